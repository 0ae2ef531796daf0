"""The views' tables whose rows each belong to one request, from the merged segments of some requests or of all."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.internal import Merged, column

_OF_REQUEST = ("parent", "episode")


def requests(merged: Merged, summary: pa.Table) -> pa.Table:
    """With `missing_tokens`. The last token is never missing, and has routing only after a teacher-forced pass."""
    spans, due = merged.spans, column(summary, "tokens") - 1
    np.maximum.at(due, merged.request[spans.segment[spans.routed]], spans.stop[spans.routed])
    return summary.append_column("missing_tokens", pa.array(due - column(summary, "routed_tokens")))


def spans(merged: Merged, summary: pa.Table) -> pa.Table:
    """`precedence` is the span's row of `merged.segments`."""
    spans, segments = merged.spans, merged.segments
    winner = spans.segment[spans.wins][np.cumsum(spans.wins) - 1]
    has_ids = column(segments, "prefix_crc") >= 0
    own = ["request_id", "segment_row", "cached_tokens", "labels", "source", "captured_at", "hides_logprobs"]
    own += ["missing_reason", "policy_text"]
    return pa.table(
        {
            **{name: segments[name].take(spans.segment) for name in own},
            **{name: segments[name].take(winner) for name in ("step", "attempt")},
            **{name: summary[name].take(merged.request[spans.segment]) for name in _OF_REQUEST},
            "start": spans.start.astype(np.int32),
            "stop": spans.stop.astype(np.int32),
            "precedence": spans.segment,
            "wins": spans.wins,
            "routed": spans.routed,
            "response": spans.response,
            "shared": spans.shared,
            "lends_ids": has_ids[spans.segment] & ~has_ids[winner],
        }
    )


def gaps(merged: Merged, summary: pa.Table) -> pa.Table:
    request, start, stop = merged.gaps
    of_request = {name: summary[name].take(request) for name in ("request_id", "attempt", *_OF_REQUEST)}
    return pa.table(of_request | {"start": start, "stop": stop})


def winning_ranges(merged: Merged, summary: pa.Table) -> pa.Table:
    """Each position of each request once, in order, as in the view `tokens`. What no segment holds has no step."""
    spans, (gap_request, gap_start, gap_stop) = merged.spans, merged.gaps
    winners, none = spans.segment[spans.wins], np.zeros(len(gap_request), bool)
    request = np.concatenate([merged.request[winners], gap_request])
    start = np.concatenate([spans.start[spans.wins], gap_start])
    order = np.lexsort((start, request))
    segment = pa.array(np.concatenate([winners, gap_request])[order], mask=order >= len(winners))
    request = request[order]
    own = ["step", "labels", "source", "captured_at", "cached_tokens"]
    return pa.table(
        {
            "request": request,
            **{name: summary[name].take(request) for name in ("request_id", *_OF_REQUEST)},
            **{name: merged.segments[name].take(segment) for name in own},
            "attempt": pc.coalesce(merged.segments["attempt"].take(segment), summary["attempt"].take(request)),
            "start": start[order],
            "stop": np.concatenate([spans.stop[spans.wins], gap_stop])[order],
            "held": segment.is_valid(),
            "routed": np.concatenate([spans.routed[spans.wins], none])[order],
            "phase": pc.if_else(np.concatenate([spans.response[spans.wins], none])[order], "response", "prompt"),
        }
    )
