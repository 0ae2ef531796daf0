"""The request headers with which a caller tags a reply."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.prepared_append import Tags

PREFIX = b"x-routelake-"
ERROR_HEADER = PREFIX + b"error"

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def read_tags(headers: Iterable[tuple[bytes, bytes]]) -> Tags:
    given: dict[str, Any] = {}
    for raw_name, raw_value in headers:
        if raw_name.lower().startswith(PREFIX):
            name = raw_name.lower().decode("latin1")
            field = name[len(PREFIX) :].replace("-", "_")
            if field not in _READERS:
                known = ", ".join(PREFIX.decode() + field.replace("_", "-") for field in _READERS)
                raise InputError(f"there is no header {name}; there are {known}")
            if field in given:
                raise InputError(f"the header {name} is given twice")
            given[field] = _READERS[field](f"the header {name}", raw_value.decode(errors="surrogateescape").strip())
    return Tags(**given)


def flag(name: str, value: str) -> bool:
    if value.lower() not in _FLAGS:
        raise InputError(f"{name} must be true or false, not {value!r}")
    return _FLAGS[value.lower()]


def integer(name: str, value: str) -> int:
    if (number := validation.spelt_number(value)) is None:
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return number


def _text(name: str, value: str) -> str:
    """As it stands, or as a JSON string: many clients send only ASCII in a header."""
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = _json(name, value)
    return validation.text(name, value)


def _labels(name: str, value: str) -> dict[str, str]:
    """A JSON object, or name=value pairs with commas between them."""
    if value.startswith("{"):
        return dict(validation.labels(_json(name, value)))
    pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"{name} must be a JSON object, or pairs as in domain=math,level=3, not {value!r}")
    return dict(validation.labels({label.strip(): text.strip() for label, _, text in pairs}))


def _json(name: str, value: str) -> Any:
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error


_READERS: dict[str, Callable[[str, str], Any]] = {
    "request_id": _text,
    "step": integer,
    "policy_version": _text,
    "group": _text,
    "labels": _labels,
    "final": flag,
    "parent": _text,
    "episode": _text,
    "attempt": integer,
}
