"""What a caller says of one request."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from routelake import validation
from routelake.capture.engines.serving.options import flag, known_keys


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Each is the field of the same name in `capture.Request`."""

    request_id: str | None = None
    step: int | None = None
    group: str | None = None
    labels: Mapping[str, str] | None = None
    final: bool = True
    start: int = 0  # earlier turns have stored the rows before this position

    @classmethod
    def read(cls, given: Any) -> Self:
        given = known_keys("a request's 'routelake'", given, list(_CHECKS))
        return cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})

    def key(self, engine_id: str, choice: int | None = None) -> str:
        """The request's id in the lake. `choice` numbers the samples of a request that asked for several."""
        base = self.request_id or engine_id
        return base if choice is None else f"{base}#{choice}"

    def request_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "request_id"}


_CHECKS: dict[str, Any] = {
    "request_id": validation.text,
    "step": validation.whole_number,
    "group": validation.label,
    "labels": lambda name, value: dict(validation.labels(value)),
    "final": flag,
    "start": validation.whole_number,
}


def version_number(version: Any) -> int | None:
    """An engine's weight version as a policy version. One that is no number, such as "default", is unknown."""
    text = str(version)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
