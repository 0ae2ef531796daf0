"""Checks on what callers hand in. Each returns the value in the form that the lake stores."""

import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError


def text(name: str, value: Any, allow_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {value!r}")
    if not value and not allow_empty:
        raise InputError(f"{name} must not be empty")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode: {value!r}") from None
    return str.__str__(value)


def texts(name: str, values: Any) -> list[str]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of texts, not {values!r}")
    return [text(f"each of {name}", value) for value in values]


def label(name: str, value: Any) -> str:
    """Text as it is, and a number as its text."""
    return str(value) if isinstance(value, numbers.Real | np.bool_) else text(name, value, allow_empty=True)


def labels(values: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(values, Mapping):
        raise InputError(f"labels must be a mapping of names to texts, not {values!r}")
    pairs = ((text("a label's name", name), value) for name, value in values.items() if value is not None)
    return tuple(sorted((name, label(f"label {name!r}", value)) for name, value in pairs))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def switch(variable: str, default: bool) -> bool:
    """An environment variable that is on or off."""
    setting = os.environ.get(variable, "").strip().lower()
    if setting not in ("", "0", "1", "false", "true"):
        raise InputError(f"{variable} must be 0 or 1, not {setting!r}")
    return setting in ("1", "true") if setting else default


def whole_number(name: str, value: Any, low: int = 0, high: int = 2**63 - 1) -> int:
    """Return `value` as an int within [low, high], or say what is wrong with it."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InputError(f"{name} must be an integer, not {value!r}")
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise InputError(f"{name} must be {bound}, not {number}")
    return number


def spelt_number(text: str) -> int | None:
    """The whole number that a text of digits alone stands for, if it surely fits 64 bits."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def number(name: str, value: Any) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    return float(value)


def seconds(name: str, value: Any) -> float:
    duration = number(name, value)
    if math.isnan(duration) or duration < 0:
        raise InputError(f"{name} must be 0 or more seconds, not {value!r}")
    return duration


def from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def array(name: str, value: Any, kinds: str) -> NDArray[Any]:
    """A list, an array or a tensor on any device, as an array whose dtype is of one of numpy's `kinds`."""
    if hasattr(value, "detach"):
        value = from_tensor(value)
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array") from error
    if values.size == 0:
        return values.astype(np.int64)
    if values.dtype.kind not in kinds:
        raise InputError(f"{name} must hold {'numbers' if 'f' in kinds else 'integers'}, not {values.dtype}")
    return values


def token_ids(value: Any) -> NDArray[np.int32]:
    ids = array("token_ids", value, "iu")
    if ids.ndim != 1 or not len(ids):
        raise InputError(f"token_ids must be one sequence of at least one token, not of shape {list(ids.shape)}")
    if ids.min() < 0 or ids.max() >= 2**31:
        position = int(np.flatnonzero((ids < 0) | (ids >= 2**31))[0])
        raise InputError(
            f"token id {ids[position]} at position {position} is outside 0 to 2^31-1; "
            "pass token_ids=None where the source has no ids"
        )
    return ids.astype("<i4")
