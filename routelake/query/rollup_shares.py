"""What each rollup file has of each period, under a filter. Small files are summed together, and large ones in parts.

Shapes: L MoE layers, E experts.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.shape import ModelShape
from routelake.lake.threads import one_core

Counts = NDArray[np.integer[Any]]
Period = tuple[int, int]  # a step and the first minute of a stretch of time, each NONE where it does not apply

NONE = -1
MINUTES = {"minute": 1, "hour": 60}

_DECODED_AT_ONCE = 1 << 17  # counts. To touch new memory for more would cost more than to decode them.


@dataclass(frozen=True)
class CellFilter:
    """The macros' filters, less the steps. Times are in microseconds since 1970."""

    phase: str | None = None
    labels: tuple[tuple[str, str | None], ...] = ()
    cached: bool | None = None
    source: str | None = None
    policy_version: float | None = None
    since: int | None = None
    until: int | None = None
    minutes: int | None = None  # cut all load into such stretches. Else only load without a step is cut, into hours.

    @property
    def equal(self) -> dict[str, Any]:
        """The columns that must have a value."""
        values = {name: getattr(self, name) for name in ("phase", "cached", "source", "policy_version")}
        return {name: value for name, value in values.items() if value is not None}


class RollupFile(NamedTuple):
    identity: Hashable  # equal where the counts are
    read: Callable[[], bytes]


class Share(NamedTuple):
    """What one file has of one period."""

    identity: Hashable  # the file's, and the period
    attempt: int
    counts: Counts  # [L, E]


def shares_of(shape: ModelShape, wanted: CellFilter, files: Sequence[RollupFile]) -> list[dict[Period, Share]]:
    """For each file."""
    contents, found = [file.read() for file in files], [dict[Period, Share]() for _ in files]
    names = {"step", "attempt", "captured_at", "tokens", *wanted.equal, *["labels"] * bool(wanted.labels)}
    with one_core():
        for rows, owners in _batches(contents, names, shape):
            for owner, period, attempt, counts in _sums(rows, owners, wanted, shape):
                if earlier := found[owner].get(period):
                    attempt, counts = max(attempt, earlier.attempt), np.add(counts, earlier.counts, dtype=np.int64)
                found[owner][period] = Share((files[owner].identity, period), attempt, counts)
    return found


def _batches(contents: list[bytes], names: set[str], shape: ModelShape) -> Iterator[tuple[pa.RecordBatch, Counts]]:
    """Whole cells, each with a row for each layer, and the number of each cell's file."""
    layers = shape.num_moe_layers
    at_once = max(_DECODED_AT_ONCE // (layers * shape.num_experts), 1) * layers
    parts: list[pa.RecordBatch] = []
    owners: list[int] = []
    for owner, data in enumerate(contents):
        reader, columns = parquet.open_columns(data, names)
        for part in reader.iter_batches(at_once, range(reader.num_row_groups), columns, use_threads=False):
            parts.append(part)
            owners += [owner] * (len(part) // layers)
            if len(owners) * layers >= at_once:
                yield pa.concat_batches(parts) if len(parts) > 1 else part, np.array(owners)
                parts, owners = [], []
    if parts:
        yield pa.concat_batches(parts), np.array(owners)


def _sums(
    rows: pa.RecordBatch, owners: Counts, wanted: CellFilter, shape: ModelShape
) -> Iterator[tuple[int, Period, int, Counts]]:
    """The file, the period, the latest attempt and the counts of each set of cells that pass."""
    layers = shape.num_moe_layers
    counts = rows["tokens"].flatten().to_numpy().reshape(-1, layers, shape.num_experts)
    steps, attempts = parquet.filled(rows["step"], NONE)[::layers], parquet.filled(rows["attempt"], 0)[::layers]
    times = rows["captured_at"].to_numpy().view(np.int64)[::layers]
    width = wanted.minutes or MINUTES["hour"]
    minutes = np.where((steps == NONE) | bool(wanted.minutes), times // 60_000_000 // width * width, NONE)
    cells = np.flatnonzero(_passes(rows, wanted)[::layers])
    keys = np.array([owners, steps, minutes])[:, cells]
    order = np.lexsort(keys)
    cells, keys = cells[order], keys[:, order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    sums = np.empty((len(firsts), *counts.shape[1:]), np.int64)
    for total, (first, stop) in zip(sums, pairwise([*firsts.tolist(), len(cells)]), strict=True):
        np.add.reduce(counts[cells[first:stop]], out=total)
    kept = sums.astype(np.int32) if sums.max(initial=0) < 2**31 else sums
    files, *periods = keys[:, firsts].tolist()
    latest = np.maximum.reduceat(attempts[cells], firsts).tolist()
    return zip(files, zip(*periods, strict=True), latest, kept, strict=True)


def _passes(rows: pa.RecordBatch, wanted: CellFilter) -> NDArray[np.bool_]:
    tests = [pc.equal(rows[name], value) for name, value in wanted.equal.items()]
    for name, value in wanted.labels:
        tests.append(pc.equal(pc.map_lookup(rows["labels"], pa.scalar(name), "first"), pa.scalar(value, pa.string())))
    for compare, bound in ((pc.greater_equal, wanted.since), (pc.less, wanted.until)):
        if bound is not None:
            tests.append(compare(rows["captured_at"].cast(pa.int64()), bound))
    passes = np.ones(len(rows), bool)
    for test in tests:
        passes &= test.fill_null(False).to_numpy(zero_copy_only=False)
    return passes
