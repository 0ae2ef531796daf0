"""What the catalog says of a request, as plain values: all that a read needs, and what a plan carries."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from routelake.lake.catalog.merge import Merged
from routelake.lake.format.commit import ID_COLUMNS
from routelake.lake.format.token_file import TokenFile
from routelake.lake.read.ranged_fetch import files_of

# The columns of the table of requests that fill a RequestMap's first fields.
_SUMMARY = ["request_id", "tokens", "complete", "step", "group_id", "labels", "annotations", "finish_reason"]
_SUMMARY += ["attempt", "parent", "episode", "joined"]


class Stretch(NamedTuple):
    """The positions from `start` to `stop` lie in `file`, from `row` on."""

    segment_id: tuple[str, int, int]  # of the request's own segment that holds them; no compaction changes it
    file: TokenFile
    row: int
    start: int
    stop: int
    prefix_crc: int | None  # of the tokens before `start`; None where the segment came without token ids
    hides_logprobs: bool | None  # those in the file are another request's


class Span(NamedTuple):
    """A range of positions, and the stretch that answers for it."""

    stretch: int
    start: int
    stop: int
    routed: bool
    response: bool


class RequestMap(NamedTuple):
    request_id: str
    num_tokens: int
    complete: bool
    step: int | None
    group: str | None
    labels: list[tuple[str, str]]
    annotations: list[tuple[str, float]]
    finish_reason: str | None
    attempt: int
    parent: str | None
    episode: str | None
    joined: bool  # it has several segments or a parent's rows, so their tokens must be compared
    stretches: list[Stretch]  # in order of precedence
    spans: list[Span]  # in order of position


def maps_of(merged: Merged, summary: pa.Table) -> list[RequestMap]:
    """A map for each request, in the order of their numbers."""
    segments, spans = merged.segments, merged.spans
    ids = zip(*(segments[name].to_pylist() for name in ID_COLUMNS), strict=True)
    places = (segments[name].to_pylist() for name in ("segment_row", "start", "stop", "prefix_crc", "hides_logprobs"))
    stretches = list(map(Stretch, ids, files_of(segments), *places))

    winners = spans.segment[spans.wins]
    owners = merged.request[winners]
    ranges = (values[spans.wins].tolist() for values in (spans.start, spans.stop, spans.routed, spans.response))
    winning = list(map(Span, (winners - merged.first_segment[owners]).tolist(), *ranges))
    first_span = np.searchsorted(owners, np.arange(len(merged.first_segment)))
    return list(
        map(
            RequestMap,
            *(summary[name].to_pylist() for name in _SUMMARY),
            [stretches[first:stop] for first, stop in pairwise(merged.first_segment.tolist())],
            [winning[first:stop] for first, stop in pairwise(first_span.tolist())],
        )
    )
