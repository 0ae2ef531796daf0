"""Compaction's work on entries: what the merge decided is written down, so that readers need not correct."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.merge import Flags, Ints, Merged, are_joined, column
from routelake.lake.format import commit
from routelake.lake.format.versions import RANGES

HIDDEN_REASON = "another segment holds these rows"


def changed_spans(merged: Merged) -> tuple[Flags, Flags]:
    """The spans whose routing is hidden, and those whose routing counts as a response on another segment's word."""
    spans = merged.spans
    return spans.routed & ~spans.wins, spans.routed & spans.wins & (spans.response != spans.sampled)


def resolve_overlaps(merged: Merged, spared: Collection[str]) -> tuple[pa.Table, set[str]]:
    """The segments with hidden rows marked as missing, and the token files that hold such rows."""
    segments, spans = merged.segments, merged.spans
    resolved = ~commit.among(segments, "request_id", spared)[spans.segment]
    hidden, rephased = (flags & resolved for flags in changed_spans(merged))
    for name, chosen in (("missing", hidden), ("responses", rephased)):
        if chosen.any():
            lists = [[tuple(each.values()) for each in ranges or ()] for ranges in segments[name].to_pylist()]
            for row, start, stop in zip(
                *(v[chosen].tolist() for v in (spans.segment, spans.start, spans.stop)), strict=True
            ):
                if lists[row] and lists[row][-1][1] == start:
                    start = lists[row].pop()[0]
                lists[row].append((start, stop))
            segments = commit.with_column(segments, name, pa.array(map(sorted, lists), RANGES, size=len(lists)))
    touched = np.zeros(len(segments), bool)
    touched[spans.segment[hidden]] = True
    reasons = pc.coalesce(segments["missing_reason"], pc.if_else(touched, HIDDEN_REASON, pa.scalar(None, pa.string())))
    stale = set(segments["file"].filter(touched).unique().to_pylist())
    return commit.with_column(segments, "missing_reason", reasons), stale


def changed_requests(merged: Merged) -> list[str]:
    hidden, rephased = changed_spans(merged)
    return list(merged.segments["request_id"].take(merged.spans.segment[hidden | rephased]).unique().to_pylist())


def joined_requests(merged: Merged) -> list[str]:
    """Those that may be conflicts."""
    return list(merged.segments["request_id"].take(merged.first_segment[:-1][are_joined(merged)]).to_pylist())


def open_to_rewinds(merged: Merged) -> set[str]:
    """The requests in which a rewind could take a segment, and leave one that it hides or calls a response.

    A segment without a step is taken to go with its request.
    """
    spans = merged.spans
    attempts, steps = column(merged.segments, "attempt"), column(merged.segments, "step")

    def outlasts(one: Ints, other: Ints) -> Flags:
        return np.asarray((attempts[one] <= attempts[other]) & ((steps[one] <= steps[other]) | (steps[other] < 0)))

    hidden, rephased = changed_spans(merged)
    interval = np.cumsum(spans.wins) - 1
    winner = spans.segment[spans.wins][interval]
    is_vouched = np.bincount(interval, spans.sampled & outlasts(spans.segment, winner))[interval] > 0
    unsafe = (hidden & ~outlasts(winner, spans.segment)) | (rephased & ~is_vouched)
    return set(merged.segments["request_id"].take(spans.segment[unsafe]).unique().to_pylist())
