"""What an engine tells the recorder about a request, and what the recorder tells back."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.format.metadata import RequestMetadata
from routelake.validation import whole_number


@dataclass(frozen=True, slots=True)
class Request(RequestMetadata):
    """A request as its engine sees it, just before its KV blocks are freed. Everything here is on the host.

    `token_ids` is the whole sequence so far, without rejected or unverified draft tokens. If it is a list it is
    read later, not copied: it may grow, but what it holds must not change. `blocks` is the block table, from
    position 0. `computed_tokens` says how many tokens have been through the model, and defaults to all but the last.
    `handle` is the engine's own id for it, where `request_id` is not unique among those that are running, or is not
    known until it ends. The other fields go to `Writer.append`.
    """

    request_id: str
    token_ids: Sequence[int] | NDArray[Any]
    blocks: Sequence[int] | NDArray[Any]
    _: KW_ONLY
    computed_tokens: int | None = None
    handle: str | None = None


@dataclass(frozen=True)
class Counters:
    """Totals so far. Each row of a finished request is counted once, when the append thread reaches it."""

    requests: int = 0  # handed to the writer
    lost_requests: int = 0  # not stored at all: malformed, refused by the writer, or beyond the backlog's bound
    rows_captured: int = 0
    rows_missing: int = 0  # the table had no trustworthy routing for them
    rows_dropped: int = 0  # given up: no room, an abort without `keep`, a finish while suspended, a lost request


def describe_requests(
    request_ids: Sequence[str], groups: Sequence[Any] | None, labels: Sequence[Any] | None, step: Any, samples: int
) -> list[Request]:
    """A batch's requests without their tokens: `samples` in a row for each prompt."""
    if isinstance(request_ids, str) or not all(isinstance(name, str) and name for name in request_ids):
        raise InputError("request_ids must be a list of non-empty strings, one for each returned sequence")
    if len(set(request_ids)) < len(request_ids):
        raise InputError("request_ids must all differ")
    if len(request_ids) % samples:
        raise InputError(f"{len(request_ids)} request_ids were given, but each prompt returns {samples} sequences")
    for name, values in (("groups", groups), ("labels", labels)):
        if values is not None and (isinstance(values, str | Mapping) or len(values) * samples != len(request_ids)):
            raise InputError(f"{name} must be a list with one entry for each of {len(request_ids) // samples} prompts")
    return [
        Request(
            request_id,
            (),
            (),
            step=None if step is None else whole_number("step", step),
            group=None if groups is None else groups[row // samples],
            labels=None if labels is None else labels[row // samples],
        )
        for row, request_id in enumerate(request_ids)
    ]
