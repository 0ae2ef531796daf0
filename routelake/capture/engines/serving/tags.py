"""What a caller says of one request."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from routelake import validation
from routelake.capture.engines.serving.options import known_keys
from routelake.errors import InputError
from routelake.lake.format import metadata
from routelake.lake.format.versions import VERSIONS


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

    def named(self, engine_id: str, choice: int | None = None) -> Self:
        """With its key for an id. An episode that has the request's id follows it, so each sample is one of its own."""
        key, follows = self.key(engine_id, choice), self.episode is not None and self.episode == self.request_id
        return replace(self, request_id=key, episode=key if follows else self.episode)

    def request_fields(self) -> dict[str, Any]:
        """Keywords for `capture.Request`, as plain JSON values."""
        columns = metadata.SegmentMetadata.of(self).columns()
        columns |= {"group": columns["group_id"], "labels": dict(columns["labels"]), "start": int(self.start)}
        return {each.name: columns[each.name] for each in fields(self) if each.name != "request_id"}

    def check_for(self, format_version: int) -> None:
        """Refuse, while the caller can still be told, what the run cannot hold."""
        VERSIONS[format_version].check({"parent": self.parent, "episode": self.episode, "attempt": self.attempt})


def check_start(start: int, num_prompt_tokens: int) -> None:
    if start > num_prompt_tokens:
        raise InputError(f"routelake's start is {start}, but the prompt has only {num_prompt_tokens} tokens")


def version_number(version: Any) -> int | None:
    """An engine's weight version as a policy version. One that is no number, such as "default", is unknown."""
    return validation.spelt_number(str(version))
