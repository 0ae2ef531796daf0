"""A run's rollups, summed with numpy. Each file and each step is worked out once, for all snapshots that have it.

Shapes: P periods, L MoE layers, E experts.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cachedmethod
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.internal import Snapshot
from routelake.lake.store.files import FolderStore
from routelake.lake.threads import MAX_THREADS, num_cores, one_core, parallel_map

Counts = NDArray[np.integer[Any]]
Period = tuple[int, int]  # a step and the first minute of a stretch of time, each NONE where it does not apply

NONE = -1
MINUTES = {"minute": 1, "hour": 60}
MEASURES = ("attempt", "picks", "max_vio", "cv", "entropy", "dead_experts", "hot_experts")

_CACHED_BYTES = 512 << 20
_CACHED_FILTERS, _CACHED_ANSWERS = 16, 4
_DECODED_AT_ONCE, _MEASURED_AT_ONCE = 1 << 18, 1 << 15  # counts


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

    @property
    def columns(self) -> set[str]:
        """Those of a rollup that a sum under this filter reads."""
        return {"step", "attempt", "captured_at", "tokens", *self.equal, *["labels"] * bool(self.labels)}


class RollupFile(NamedTuple):
    identity: Hashable  # equal where the counts are
    read: Callable[[], bytes]


class _Share(NamedTuple):
    """What one file has of one period."""

    identity: Hashable  # the file's, and the period
    attempt: int
    counts: Counts  # [L, E]


class _Sums(NamedTuple):
    """The files that have been summed under one filter."""

    shares: dict[Hashable, dict[Period, _Share]]  # by the file's identity
    nbytes: int


class Remembered:
    """What the snapshots of one run share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sums = LRUCache[CellFilter, _Sums](_CACHED_BYTES, lambda sums: min(sums.nbytes, _CACHED_BYTES))
        self.measures = LRUCache[Hashable, dict[Period, tuple[list[Hashable], NDArray[np.float64]]]](_CACHED_FILTERS)
        self.labels: dict[Hashable, set[tuple[str, str]]] = {}


_answered_once = cachedmethod(
    lambda self: self._answers,
    lambda self, wanted, steps, *more: (wanted, tuple(steps), *more),
    lambda self: self._lock,
)


class LoadSums:
    """`files_by_step` has NONE for the load without a step."""

    def __init__(
        self, snapshot: Snapshot, files_by_step: Mapping[int, list[RollupFile]], remembered: Remembered
    ) -> None:
        self._shape = snapshot.manifest.shape
        self._threads = num_cores() if isinstance(snapshot.store, FolderStore) else MAX_THREADS
        self._files_by_step = files_by_step
        self._remembered = remembered
        self._answers = LRUCache[Hashable, Any](_CACHED_ANSWERS)  # one query may ask the same several times
        self._lock = threading.Lock()

    @property
    def steps(self) -> Collection[int]:
        return self._files_by_step.keys()

    def with_load(self, steps: Collection[int]) -> set[int]:
        return {step for step, _ in self._shares(CellFilter(), steps)}

    def totals(self, wanted: CellFilter, steps: Collection[int]) -> Counts | None:
        """[L, E], unless nothing passes the filter."""
        shares = [share for each in self._shares(wanted, steps).values() for share in each]
        return _sum(shares) if shares else None

    @_answered_once
    def measures(
        self, wanted: CellFilter, steps: Collection[int], per: str
    ) -> tuple[list[Period], NDArray[np.float64]]:
        """The periods that have load, and their MEASURES [P, L, M].

        `per` is "step", "minute", "hour", or "period": the step, and the hour where there is none.
        """
        periods: dict[Period, list[_Share]] = defaultdict(list)
        for (step, minute), shares in self._shares(replace(wanted, minutes=MINUTES.get(per)), steps).items():
            periods[NONE if per in MINUTES else step, NONE if per == "step" else minute] += shares
        with self._remembered.lock:
            known = self._remembered.measures.setdefault((wanted, MINUTES.get(per)), {})
            sources = {period: [share.identity for share in shares] for period, shares in periods.items()}
            new = [period for period in periods if period not in known or known[period][0] != sources[period]]
            at_once = max(_MEASURED_AT_ONCE // (self._shape.num_moe_layers * self._shape.num_experts), 1)
            for first in range(0, len(new), at_once):
                some = new[first : first + at_once]
                for period, measures in zip(some, _measure([periods[period] for period in some]), strict=True):
                    known[period] = sources[period], measures
            found = np.array([known[period][1] for period in periods])
        return list(periods), found.reshape(len(periods), self._shape.num_moe_layers, len(MEASURES))

    def idle(self) -> list[tuple[Period, int, int, int]]:
        """The experts that had tokens, but none in the newest period: last period, layer, number and tokens."""
        shares, found = self._shares(CellFilter(), self.steps), []
        for has_step in (True, False):
            periods = sorted((period for period in shares if (period[0] != NONE) == has_step), reverse=True)
            if not periods:
                continue
            unseen = _sum(shares[periods[0]]) == 0
            total = _sum([share for period in periods for share in shares[period]]) if unseen.any() else unseen
            unseen &= total > 0
            for period in periods[1:]:
                if not unseen.any():
                    break
                for layer, expert in np.argwhere(unseen & (_sum(shares[period]) > 0)).tolist():
                    found.append((period, self._shape.moe_layers[layer], expert, int(total[layer, expert])))
                    unseen[layer, expert] = False
        return found

    def labels(self) -> set[tuple[str, str]]:
        """The names and values of the rollup labels that have load."""
        known, files = self._remembered.labels, self._files(self.steps)
        found = parallel_map(_labels, new := [file for file in files if file.identity not in known], self._threads)
        known = known | {file.identity: labels for file, labels in zip(new, found, strict=True)}
        self._remembered.labels = known = {file.identity: known[file.identity] for file in files}
        return set().union(*known.values())

    def _files(self, steps: Iterable[int]) -> list[RollupFile]:
        return list({file.identity: file for step in steps for file in self._files_by_step.get(step, ())}.values())

    @_answered_once
    def _shares(self, wanted: CellFilter, steps: Collection[int]) -> dict[Period, list[_Share]]:
        files = self._files(steps)
        with self._remembered.lock:  # throughout, since a page's charts ask for the same files at once
            known = self._summed(wanted, files)
        shares, steps = defaultdict(list), set(steps)
        for file in files:
            for period, share in known[file.identity].items():
                if period[0] in steps:
                    shares[period].append(share)
        return shares

    def _summed(self, wanted: CellFilter, files: list[RollupFile]) -> dict[Hashable, dict[Period, _Share]]:
        """It forgets the files that this snapshot does not have."""
        known, _ = self._remembered.sums.get(wanted, ({}, 0))
        if new := [file for file in files if file.identity not in known]:
            found = parallel_map(partial(self._sum_file, wanted), new, self._threads)
            known = {file.identity: known[file.identity] for file in self._files(self.steps) if file.identity in known}
            known |= {file.identity: shares for file, shares in zip(new, found, strict=True)}
            num_shares = len(known) + sum(map(len, known.values()))
            share_bytes = 4 * self._shape.num_moe_layers * self._shape.num_experts + 500
            self._remembered.sums[wanted] = _Sums(known, num_shares * share_bytes)
        return known

    def _sum_file(self, wanted: CellFilter, file: RollupFile) -> dict[Period, _Share]:
        data, shape = file.read(), (self._shape.num_moe_layers, self._shape.num_experts)
        # A little at a time: to touch new memory for a whole file costs more than to decode it.
        rows_at_once = max(_DECODED_AT_ONCE // math.prod(shape), 1) * shape[0]
        shares: dict[Period, _Share] = {}
        with one_core():
            reader, columns = parquet.open_columns(data, wanted.columns)
            for rows in reader.iter_batches(rows_at_once, range(reader.num_row_groups), columns, use_threads=False):
                counts = rows["tokens"].flatten().to_numpy().reshape(-1, *shape)
                attempts = parquet.filled(rows["attempt"], 0)[:: shape[0]].tolist()
                for period, cells in _passing(rows, shape[0], wanted).items():
                    load, attempt = counts[cells].sum(axis=0), max(attempts[cell] for cell in cells)
                    if earlier := shares.get(period):
                        load, attempt = load + earlier.counts, max(attempt, earlier.attempt)
                    load = load.astype(np.int32) if load.max() < 2**31 else load
                    shares[period] = _Share((file.identity, period), attempt, load)
        return shares


def _passing(rows: pa.RecordBatch, num_layers: int, wanted: CellFilter) -> dict[Period, list[int]]:
    """The numbers of the cells that pass, by period. A cell has a row for each layer."""
    steps = parquet.filled(rows["step"], NONE)[::num_layers]
    times = rows["captured_at"].to_numpy().view(np.int64)[::num_layers]
    tests = [pc.equal(rows[name], value) for name, value in wanted.equal.items()]
    for name, value in wanted.labels:
        tests.append(pc.equal(pc.map_lookup(rows["labels"], pa.scalar(name), "first"), pa.scalar(value, pa.string())))
    passes = np.ones(len(steps), bool)
    for test in tests:
        passes &= test.fill_null(False).to_numpy(zero_copy_only=False)[::num_layers]
    if wanted.since is not None:
        passes &= times >= wanted.since
    if wanted.until is not None:
        passes &= times < wanted.until
    width, by_period = wanted.minutes or MINUTES["hour"], defaultdict(list)
    for cell, step, time in zip(
        np.flatnonzero(passes).tolist(), steps[passes].tolist(), times[passes].tolist(), strict=True
    ):
        by_period[step, time // 60_000_000 // width * width if step == NONE or wanted.minutes else NONE].append(cell)
    return by_period


def _labels(file: RollupFile) -> set[tuple[str, str]]:
    table = parquet.open_file(file.read()).read(["labels", "layer"], use_threads=False)
    cells = table.filter(pc.equal(table["layer"], pc.min(table["layer"])))
    return {pair for labels in cells["labels"].to_pylist() for pair in labels}


def _sum(shares: list[_Share]) -> Counts:
    total = shares[0].counts.astype(np.int64)
    for share in shares[1:]:
        total += share.counts
    return total


def _measure(periods: list[list[_Share]]) -> NDArray[np.float64]:
    """[P, L, M], as the aggregates of sql/load.sql define them."""
    load = np.array([shares[0].counts if len(shares) == 1 else _sum(shares) for shares in periods], np.float64)
    picks = load.sum(axis=2)
    mean = picks / load.shape[2]
    deviations = load - mean[..., None]
    measures = {
        "attempt": np.array([max(share.attempt for share in shares) for shares in periods])[:, None],
        "picks": picks,
        "max_vio": load.max(axis=2) / mean - 1,
        "cv": np.sqrt(np.einsum("ple,ple->pl", deviations, deviations) / load.shape[2]) / mean,
        "entropy": np.maximum(np.log(picks) - np.einsum("ple,ple->pl", load, np.log(np.maximum(load, 1))) / picks, 0),
        "dead_experts": np.count_nonzero(load == 0, axis=2),
        "hot_experts": np.count_nonzero(deviations > mean[..., None], axis=2),
    }
    return np.stack(np.broadcast_arrays(*(measures[name] for name in MEASURES)), axis=2)
