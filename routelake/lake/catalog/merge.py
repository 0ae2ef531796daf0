"""Which segment answers for each position of a request. `get`, the views and the rollups all take it from here.

Routing that is present beats missing; then the lowest (stop, policy version, segment id) wins, because the earlier
segment's routing produced the sampled tokens. A token is a response if any segment says that it was sampled.
A reference, which holds the beginning of a segment in rows that others share, ranks as that segment does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.format.commit import ID_COLUMNS, Kind, among, of_kind

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

NO_TOKEN_IDS = "no token ids"  # in a segment's missing_reason: its history cannot be held against other segments'

_PRECEDENCE = ["request_id", "stop", "policy_version", *ID_COLUMNS, "inherited"]
_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1


@dataclass(frozen=True)
class Spans:
    """A row for each segment over each range of positions in which nothing changes, by request and position."""

    segment: Ints  # a row of Merged.segments
    start: Ints
    stop: Ints
    wins: Flags  # this segment answers for the range
    routed: Flags  # this segment has routing here
    sampled: Flags  # this segment calls it a response
    response: Flags  # some segment does
    shared: Flags  # other segments hold the range too


@dataclass(frozen=True)
class Merged:
    segments: pa.Table  # by request, then in order of precedence
    request: Ints  # each segment's request number
    first_segment: Ints  # of each request, and then the number of segments
    spans: Spans
    gaps: tuple[Ints, Ints, Ints]  # request number, start and stop of the ranges that no segment holds
    contiguous: Flags  # by request: every position but the last has a row, be it a missing one, and they join up


def column(table: pa.Table, name: str, null: int = -1) -> Ints:
    return parquet.filled(table[name], null).astype(np.int64)


def whole_stops(segments: pa.Table) -> pa.ChunkedArray:
    return pc.coalesce(segments["whole_stop"], segments["stop"])


def in_precedence(entries: pa.Table) -> pa.Table:
    """The segments among these entries. Entries are wide, so they are chosen and ordered in one copy."""
    if len(entries) <= 1:
        return of_kind(entries, Kind.SEGMENT)
    rows = np.flatnonzero(among(entries, "kind", [Kind.SEGMENT.value]))
    ranks = entries.select(_PRECEDENCE).set_column(1, "stop", whole_stops(entries)).take(rows)
    return entries.take(rows[pc.sort_indices(ranks, [(name, "ascending") for name in _PRECEDENCE]).to_numpy()])


def merge(entries: pa.Table) -> Merged:
    """Merge the segments of any number of requests at once, from their commit entries alone."""
    segments = in_precedence(entries)
    request = np.asarray(segments["request_id"].combine_chunks().dictionary_encode().indices, np.int64)
    first_segment = np.flatnonzero(np.diff(request, prepend=-1, append=-2)) if len(request) else np.zeros(1, np.int64)

    # All requests lie on one axis, far apart, which is cut wherever anything changes.
    base = request << _POSITION_BITS
    start, stop = base + column(segments, "start"), base + column(segments, "stop")
    rows_stop = start + column(segments, "num_rows")
    response_start = np.clip(base + column(segments, "prompt_tokens", null=2**31 - 1), start, stop)
    holes, responses = ranges(segments, "missing", base), ranges(segments, "responses", base)
    cuts = np.sort(np.concatenate([base, start, stop, rows_stop, response_start, *holes[1:], *responses[1:]]))
    cuts = cuts[np.diff(cuts, prepend=-1) != 0]  # numpy 2.4's `unique` hashes, and takes 100 times as long on these

    # A span pairs a segment with one of the intervals between cuts that it holds.
    low, high = np.searchsorted(cuts, start), np.searchsorted(cuts, stop)
    shift = np.cumsum(high - low) - high  # from an interval's number to its span's, by segment
    segment = np.repeat(np.arange(len(segments)), high - low)
    interval = np.arange(len(segment)) - shift[segment]

    def within(owner: Ints, first: Ints, end: Ints) -> Flags:
        return covered(len(segment), *(np.searchsorted(cuts, edge) + shift[owner] for edge in (first, end)))

    has_row = cuts[interval] < rows_stop[segment]
    routed = has_row & ~within(*holes)
    sampled = (cuts[interval] >= response_start[segment]) | within(*responses)

    def holders(flags: Any = slice(None)) -> Ints:
        return np.bincount(interval[flags], minlength=len(cuts))

    order = np.lexsort((segment, ~routed, interval))
    ordered = interval[order]
    spans = Spans(
        segment=segment[order],
        start=cuts[ordered] & _POSITION_MASK,
        stop=cuts[ordered + 1] & _POSITION_MASK,
        wins=np.diff(ordered, prepend=-1) != 0,
        routed=routed[order],
        sampled=sampled[order],
        response=holders(sampled)[ordered] > 0,
        shared=holders()[ordered] > 1,
    )
    owner = cuts >> _POSITION_BITS
    end = np.maximum.accumulate(stop)[first_segment[1:] - 1][owner]
    gap = np.flatnonzero((holders() == 0) & (cuts < end))
    contiguous = np.ones(len(first_segment) - 1, bool)
    contiguous[owner[(holders(has_row) == 0) & (cuts < end - 1)]] = False
    contiguous &= ~_has_unchecked_turn(segments, first_segment[:-1])
    gaps = owner[gap], cuts[gap] & _POSITION_MASK, cuts[gap + 1] & _POSITION_MASK
    return Merged(segments, request, first_segment, spans, gaps, contiguous)


def are_joined(merged: Merged) -> Flags:
    """By request: it has several segments, or rows of a parent. So their tokens may disagree."""
    is_apart = (column(merged.segments, "whole_stop") < 0) | (column(merged.segments, "inherited") >= 0)
    return np.bincount(merged.request[is_apart], minlength=len(merged.contiguous)) > 1


def _has_unchecked_turn(segments: pa.Table, firsts: Ints) -> Flags:
    """By request: it has several turns, and a chat template may have changed their history with no ids to show it."""
    reasons = segments["missing_reason"]
    if len(firsts) == len(segments) or reasons.null_count == len(segments):
        return np.zeros(len(firsts), bool)
    marked = parquet.filled(pc.match_substring(reasons, NO_TOKEN_IDS), False)
    shortest = np.minimum.reduceat(column(segments, "prompt_tokens", null=2**31 - 1), firsts)
    longest = np.maximum.reduceat(column(segments, "prompt_tokens"), firsts)
    return np.asarray(np.logical_or.reduceat(marked, firsts) & (shortest < longest))


def ranges(segments: pa.Table, name: str, base: Ints) -> tuple[Ints, Ints, Ints]:
    """The segment, start and stop of every range in a column of ranges, each moved by its segment's `base`."""
    lists = segments[name].combine_chunks()
    owner = np.asarray(lists.value_parent_indices(), np.int64)
    starts, stops = (np.asarray(values, np.int64) for values in lists.flatten().flatten())
    return owner, base[owner] + starts, base[owner] + stops


def covered(size: int, starts: Ints, stops: Ints) -> Flags:
    """Which of `size` places lie in any of the ranges."""
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1))[:size] > 0
