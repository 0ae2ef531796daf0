"""Checks on what callers hand in. Each returns the value in the form that the lake stores."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.lake.errors import InputError
from routelake.lake.shape import ModelShape

_BLOCK_COMPARISONS = 3 << 18  # at a time, to stay in the L2 cache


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


def array(name: str, value: Any, kinds: str) -> NDArray[Any]:
    """A list, an array or a tensor on any device, as an array whose dtype is of one of numpy's `kinds`."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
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


def experts(value: Any, shape: ModelShape, start: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Narrow ids [R, L, K] for the rows from position `start` on, and which rows are present [R]."""
    ids = _moe_layers(array("experts", value, "iu"), shape, start)
    valid = np.ones(len(ids), bool)
    if ids.size and (ids.max() >= shape.num_experts or (ids.dtype.kind == "i" and ids.min() < 0)):
        valid = ~(ids == -1).all(axis=(1, 2))
        outside = ((ids < 0) | (ids >= shape.num_experts)) & valid[:, None, None]
        if outside.any():
            row, layer, slot = np.unravel_index(outside.argmax(), outside.shape)
            hint = "; only a token whose ids are all -1 counts as missing" if ids[row, layer, slot] == -1 else ""
            raise InputError(
                f"position {start + row}, layer {shape.moe_layers[layer]}: "
                f"expert id {ids[row, layer, slot]} is outside 0 to {shape.num_experts - 1}{hint}"
            )
    narrow = ids.astype(shape.dtype, order="C", copy=not valid.all())
    if not valid.all():
        narrow[~valid] = np.arange(shape.top_k)
    repeat = _first_repeat(narrow.reshape(-1), shape)
    if repeat is not None:
        token, index = divmod(repeat // shape.top_k, shape.num_moe_layers)
        hint = "" if narrow[token, index].any() else "; all zeros is what an engine leaves where it captured nothing"
        raise InputError(
            f"position {start + token}, layer {shape.moe_layers[index]}: "
            f"an expert is repeated in {narrow[token, index].tolist()}{hint}"
        )
    return narrow, valid


def _moe_layers(ids: NDArray[Any], shape: ModelShape, start: int) -> NDArray[Any]:
    """Take rows with the MoE layers alone, or with all layers, where the dense ones must be blank."""
    if ids.shape == (0,):
        return ids.reshape(0, shape.num_moe_layers, shape.top_k)
    if ids.shape[1:] == (shape.num_moe_layers, shape.top_k):
        return ids
    if ids.shape[1:] != (shape.num_layers, shape.top_k):
        raise InputError(
            f"experts must have shape [rows, {shape.num_moe_layers}, {shape.top_k}] for {shape}, not {list(ids.shape)}"
        )
    dense = np.setdiff1d(np.arange(shape.num_layers), shape.moe_layers)
    routed = np.argwhere((ids[:, dense] != ids[:, dense, :1]).any(axis=2))
    if len(routed):
        row, layer = routed[0]
        raise InputError(
            f"position {start + row}, layer {dense[layer]}: a dense layer holds routing; the run has {shape}"
        )
    return ids[:, list(shape.moe_layers)]


def _first_repeat(flat: NDArray[Any], shape: ModelShape) -> int | None:
    """The index of an id that comes again within its group of K, in the first such group.

    Comparing the flat array with shifted copies of itself is many times faster than sorting each group. Every other
    group has a spare bit set, so that neighbouring groups never match.
    """
    top_k = shape.top_k
    marks = _marks(top_k, 8 if shape.num_experts <= 128 else 16)
    block_ids = len(marks) - top_k
    for first in range(0, len(flat), block_ids):
        block = flat[first : first + block_ids]
        marked = marks[: len(block) + top_k].copy()
        marked[: len(block)] |= block
        shifted = np.ndarray((top_k, len(block)), marked.dtype, marked, 0, marked.strides * 2)
        equal = shifted[1:] == shifted[0]
        if equal.any():
            return first + int(equal.any(0).argmax())
    return None


@functools.lru_cache(4)
def _marks(top_k: int, bits: int) -> NDArray[Any]:
    groups = np.arange(max(_BLOCK_COMPARISONS // top_k**2, 1) + 1)
    return np.repeat(groups % 2 << bits - 1, top_k).astype(f"uint{bits}")
