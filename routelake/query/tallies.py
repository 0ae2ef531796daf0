"""Sums over a run's catalog, which grow with its steps and commits, and not with its requests.

Each has rows by request, for `Carried`, and a way to sum them. A key may come more than once, so SQL sums again.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.format.parquet import LABELS, TIME, filled
from routelake.lake.internal import Merged, column
from routelake.query.request_rows import winning_ranges

STUCK = "the capture was stuck"  # in a segment's missing_reason

_LABEL = "label "  # before a rollup label's name, in the name of its column
_TALLIES = {
    **dict.fromkeys(("requests", "tokens", "routed", "missing", "rewards", "reward"), "sum"),
    **dict.fromkeys(("attempt", "captured_at"), "max"),
}
_ARRIVALS = {"segments": "sum", "tokens": "sum", "stuck": "sum", "stuck_request": "min", "first": "min", "last": "max"}


def tally_rows(merged: Merged, summary: pa.Table, labels: Sequence[str]) -> pa.Table:
    """A row for each range of tokens, and one for each request, which has no phase.

    A token has the step and the labels of the segment that holds it, or else its request's. A request's last token was
    never forwarded, so it is not missing.
    """
    ranges = winning_ranges(merged, summary)
    request, held, routed = ranges["request"], ranges["held"], filled(ranges["routed"], False)
    start, stop = column(ranges, "start"), column(ranges, "stop")
    due = np.minimum(stop, column(summary, "tokens")[request.to_numpy()] - 1)
    of_requests = {name: summary[name] for name in ("step", "captured_at")} | _labels(summary, labels)
    of_segments = {name: ranges[name] for name in ("step", "captured_at")} | _labels(ranges, labels)
    of_ranges = {name: pc.if_else(held, of_segments[name], each.take(request)) for name, each in of_requests.items()}
    reward = pc.map_lookup(summary["annotations"], "reward", "first")
    rewarded = filled(pc.is_finite(reward), False)
    of_ranges |= {name: ranges[name] for name in ("request_id", "attempt", "phase")} | {
        "minute": pc.floor_temporal(of_ranges["captured_at"], unit="minute"),
        "captured_at": pa.nulls(len(ranges), TIME),
        "tokens": stop - start,
        "routed": (stop - start) * routed,
        "missing": (due - start) * ~routed,
    }
    of_requests |= {name: summary[name] for name in ("request_id", "attempt")} | {
        "minute": pc.floor_temporal(summary["captured_at"], unit="minute"),
        "requests": np.ones(len(summary), np.int64),
        "rewards": rewarded.astype(np.int64),
        "reward": pc.if_else(rewarded, reward, 0.0),
    }
    return _by_step(pa.concat_tables([pa.table(of_ranges), pa.table(of_requests)], promote_options="default"))


def sum_tallies(rows: pa.Table) -> pa.Table:
    """By step, minute, phase and rollup labels."""
    names = [name for name in rows.column_names if name.startswith(_LABEL)]
    sums = _summed(rows, ["step", "minute", "phase", *names], _TALLIES)
    label, row = np.tile(np.arange(len(names)), len(sums)), np.repeat(np.arange(len(sums)), len(names))
    keys = pa.array([name.removeprefix(_LABEL) for name in names], pa.string()).take(label)
    values = pa.chunked_array([part for name in names for part in sums[name].chunks], pa.string()).combine_chunks()
    offsets = np.arange(len(sums) + 1, dtype=np.int32) * len(names)
    labels = pa.MapArray.from_arrays(offsets, keys, values.take(label * len(sums) + row), LABELS)
    return sums.drop_columns(names).append_column("labels", labels)


def arrival_rows(segments: pa.Table) -> pa.Table:
    stuck = filled(pc.match_substring(segments["missing_reason"], STUCK), False)
    columns = {name: segments[name] for name in ("request_id", "writer", "sequence", "source", "attempt", "step")} | {
        "minute": pc.floor_temporal(segments["captured_at"], unit="minute"),
        "segments": np.ones(len(segments), np.int64),
        "tokens": column(segments, "stop") - column(segments, "start"),
        "stuck": stuck.astype(np.int64),
        "stuck_request": pc.if_else(stuck, segments["request_id"], None),
        "first": segments["captured_at"],
        "last": segments["captured_at"],
    }
    return _by_step(pa.table(columns))


def sum_arrivals(rows: pa.Table) -> pa.Table:
    """By commit, step and minute."""
    return _summed(rows, ["writer", "sequence", "source", "attempt", "step", "minute"], _ARRIVALS)


def _labels(table: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    return {_LABEL + name: pc.map_lookup(table["labels"], pa.scalar(name), "first") for name in names}


def _by_step(rows: pa.Table) -> pa.Table:
    """So that a chunk has few keys, and that retention touches few chunks."""
    return rows.take(np.lexsort((filled(rows["minute"].cast(pa.int64()), 0), column(rows, "step"))))


def _summed(rows: pa.Table, keys: list[str], how: dict[str, str]) -> pa.Table:
    sums = rows.group_by(keys, use_threads=False).aggregate(list(how.items()))
    return sums.rename_columns({f"{name}_{function}": name for name, function in how.items()})
