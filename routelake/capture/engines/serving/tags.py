"""What a caller says of one request."""

from dataclasses import dataclass, fields
from typing import Any, Self

from routelake import validation
from routelake.capture.engines.serving.options import known_keys
from routelake.lake.format import metadata


@dataclass(frozen=True, kw_only=True, slots=True)
class Tags(metadata.Tags):
    request_id: str | None = None
    start: int = 0  # earlier turns have stored the rows before this position

    @classmethod
    def read(cls, given: Any) -> Self:
        tags = cls(**known_keys("a request's 'routelake'", given, [field.name for field in fields(cls)]))
        metadata.SegmentMetadata.of(tags).columns()
        validation.whole_number("start", tags.start)
        if tags.request_id is not None:
            validation.text("request_id", tags.request_id)
        return tags

    def key(self, engine_id: str, choice: int | None = None) -> str:
        """The request's id in the lake. `choice` numbers the samples of a request that asked for several."""
        base = self.request_id or engine_id
        return base if choice is None else f"{base}#{choice}"

    def request_fields(self) -> dict[str, Any]:
        """Keywords for `capture.Request`, as plain JSON values."""
        columns = metadata.SegmentMetadata.of(self).columns()
        plain = {"group": columns["group_id"], "labels": dict(columns["labels"]), "final": columns["final"]}
        plain |= {"step": columns["step"], "start": int(self.start)}
        return {name: value for name, value in self.keywords().items() if name != "request_id"} | plain


def version_number(version: Any) -> int | None:
    """An engine's weight version as a policy version. One that is no number, such as "default", is unknown."""
    return validation.spelt_number(str(version))
