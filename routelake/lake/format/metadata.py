"""What a caller says of a segment, beside its tokens and its routing: the keywords of `Writer.append`.

A field declared here is taken by the writer, the writer's process, the recorder's `Request` and ingest. To store it,
give it a `_stored` check, and a column in `SegmentInfo` and the commit file.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from routelake import validation

Function = TypeVar("Function", bound=Callable[..., Any])


def _stored(check: Callable[[str, Any], Any], default: Any = None, column: str | None = None, empty: Any = None) -> Any:
    """A field that is checked on its own, and stored in a column of its name. An optional one's None is `empty`."""
    return field(default=default, metadata={"check": check, "column": column, "empty": empty})


@dataclass(frozen=True, kw_only=True, slots=True)
class Tags:
    """What the job knows of a request, and its engine does not."""

    step: int | None = _stored(validation.whole_number)
    group: str | int | None = _stored(validation.label, column="group_id")
    labels: Mapping[str, Any] | None = _stored(lambda _, labels: validation.labels(labels), empty=())
    final: bool = _stored(validation.flag, True)
    parent: str | None = _stored(validation.text)  # the request that holds this one's positions before `start`
    episode: str | int | None = _stored(validation.label)
    attempt: int | None = _stored(functools.partial(validation.whole_number, high=2**31 - 1))  # None: the writer's


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestMetadata(Tags):
    """With what the engine knows of the request."""

    start: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    logprobs: ArrayLike | None = None
    finish_reason: str | None = _stored(validation.label)


@dataclass(frozen=True, kw_only=True, slots=True)
class SegmentMetadata(RequestMetadata):
    """With what is known once the rows have been read."""

    policy_version: ArrayLike | str | None = None
    missing_reason: str | None = _stored(validation.label)

    @classmethod
    def of(cls, source: Tags, /, **changes: Any) -> Self:
        """The fields that this class shares with `source`, and the `changes`."""
        shared = {each.name: getattr(source, each.name) for each in _fields(cls) if hasattr(source, each.name)}
        return cls(**shared | changes)

    def keywords(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in _fields(type(self))}

    def columns(self) -> dict[str, Any]:
        """The `_stored` fields, checked. The others depend on the arrays, and `build_segment` checks them."""
        return {
            column: empty if (value := getattr(self, name)) is None and optional else check(name, value)
            for name, optional, check, column, empty in _STORED
        }


_STORED = [
    (each.name, each.default is None, how["check"], how["column"] or each.name, how["empty"])
    for each in fields(SegmentMetadata)
    if (how := each.metadata)
]


def takes_keywords_of(metadata: type[Tags]) -> Callable[[Function], Function]:
    """Show these fields in a function's signature, in place of its `**keywords`."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *inspect.signature(metadata).parameters.values()])
        return function

    return describe


_fields: Callable[[type], tuple[Field[Any], ...]] = functools.cache(fields)
