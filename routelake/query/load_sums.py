"""A run's rollups, summed with numpy. Each file and each step is worked out once, for all snapshots that have it.

Shapes: P periods, L MoE layers, E experts.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from cachetools import LRUCache, cachedmethod
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.internal import Snapshot
from routelake.lake.store.files import FolderStore
from routelake.lake.threads import MAX_THREADS, in_lots, num_cores, parallel_map
from routelake.query.rollup_shares import MINUTES, NONE, CellFilter, Counts, Period, RollupFile, Share, shares_of

MEASURES = ("attempt", "picks", "max_vio", "cv", "entropy", "dead_experts", "hot_experts")

_CACHED_BYTES = 512 << 20
_CACHED_FILTERS, _CACHED_ANSWERS = 16, 4
_MEASURED_AT_ONCE = 1 << 15  # counts


class _Sums(NamedTuple):
    """The files that have been summed under one filter."""

    shares: dict[Hashable, dict[Period, Share]]  # by the file's identity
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
        periods: dict[Period, list[Share]] = defaultdict(list)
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
    def _shares(self, wanted: CellFilter, steps: Collection[int]) -> dict[Period, list[Share]]:
        files = self._files(steps)
        with self._remembered.lock:  # throughout, since a page's charts ask for the same files at once
            known = self._summed(wanted, files)
        shares, steps = defaultdict(list), set(steps)
        for file in files:
            for period, share in known[file.identity].items():
                if period[0] in steps:
                    shares[period].append(share)
        return shares

    def _summed(self, wanted: CellFilter, files: list[RollupFile]) -> dict[Hashable, dict[Period, Share]]:
        """It forgets the files that this snapshot does not have."""
        known, _ = self._remembered.sums.get(wanted, ({}, 0))
        if new := [file for file in files if file.identity not in known]:
            lots = in_lots(new, self._threads)
            found = chain.from_iterable(parallel_map(partial(shares_of, self._shape, wanted), lots, self._threads))
            known = {file.identity: known[file.identity] for file in self._files(self.steps) if file.identity in known}
            known |= {file.identity: shares for file, shares in zip(new, found, strict=True)}
            num_shares = len(known) + sum(map(len, known.values()))
            share_bytes = 4 * self._shape.num_moe_layers * self._shape.num_experts + 500
            self._remembered.sums[wanted] = _Sums(known, num_shares * share_bytes)
        return known


def _labels(file: RollupFile) -> set[tuple[str, str]]:
    table = parquet.open_file(file.read()).read(["labels", "layer"], use_threads=False)
    cells = table.filter(pc.equal(table["layer"], pc.min(table["layer"])))
    return {pair for labels in cells["labels"].to_pylist() for pair in labels}


def _sum(shares: list[Share]) -> Counts:
    total = shares[0].counts.astype(np.int64)
    for share in shares[1:]:
        total += share.counts
    return total


def _measure(periods: list[list[Share]]) -> NDArray[np.float64]:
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
