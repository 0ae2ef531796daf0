"""Retention: its limits, and which requests they drop.

The ledger shows which cohorts are past a limit. Only their entries are read, and each request is then judged by itself.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from routelake.lake.catalog.merge import Flags, Ints
from routelake.lake.format.commit import Kind, among
from routelake.lake.format.ledger import COHORT, MINUTE, numbers
from routelake.lake.format.timeline import Timeline
from routelake.lake.upkeep import quantities
from routelake.lake.upkeep.retention_units import RetentionUnits
from routelake.validation import whole_number

ABANDONED_AFTER = timedelta(days=1)
AGE_SLACK = 0.01  # of `keep_for`. Time never stands still, and without it every pass would read the catalog.

_NEVER, _ALWAYS = -(2**62), 2**62

Cohort = tuple[int, ...]


@dataclass(frozen=True)
class Retention:
    keep_steps: int | None = None
    keep_for: float | None = None  # seconds
    keep_bytes: int | None = None

    @classmethod
    def checked(cls, keep_steps: Any, keep_for: Any, keep_bytes: Any, as_flags: bool = False) -> "Retention":
        steps, age, size = (f"--keep-{end}" if as_flags else f"keep_{end}" for end in ("steps", "for", "bytes"))
        return cls(
            None if keep_steps is None else whole_number(steps, keep_steps, 1),
            None if keep_for is None else quantities.duration(age, keep_for, needs_unit=True),
            None if keep_bytes is None else quantities.size(size, keep_bytes),
        )

    def __str__(self) -> str:
        limits = [
            self.keep_steps and f"{self.keep_steps} step{'s' * (self.keep_steps > 1)}",
            self.keep_for and quantities.duration_text(self.keep_for),
            self.keep_bytes and quantities.size_text(self.keep_bytes),
        ]
        return ", ".join(map(str, filter(None, limits))) or "all"


class Expiry:
    """What is past the limits now. `excess` is the share of the rows that must go for the limit of size.

    A request that is not complete may still be going, and its later turns would lack their start. So it stays until the
    run is finished, or until it had been silent for ABANDONED_AFTER when what a limit keeps began.
    """

    def __init__(
        self,
        retention: Retention,
        cohorts: pa.Table,
        timeline: Timeline,
        finished: bool,
        excess: float,
        stuck: Collection[Cohort],
    ) -> None:
        self.timeline, self._finished = timeline, finished
        self._silence = ABANDONED_AFTER // timedelta(microseconds=1)
        attempt, step, _, final = places = [numbers(cohorts, name) for name in COHORT]
        first_at, last_at = numbers(cohorts, "first_at"), numbers(cohorts, "last_at")
        live = timeline.holds(attempt, step)
        steps = np.unique(step[live & (step >= 0)])[::-1]
        is_newest = live & np.isin(step, steps[:1])
        over = (final > 0) | ~live | finished
        keys = np.column_stack(places)
        free = np.array([tuple(key) not in stuck for key in keys.tolist()], bool) if stuck else np.ones(len(keys), bool)

        self._below_step, self._kept_from, self._went_back_at = 0, _NEVER, _ALWAYS
        if retention.keep_steps is not None and len(steps) > retention.keep_steps:
            self._below_step = int(steps[retention.keep_steps]) + 1
            if retention.keep_steps:
                self._kept_from = int(first_at[live & (step >= self._below_step)].min())
                self._went_back_at = int(last_at[is_newest].max())
        due = free & live & self._by_steps(step, first_at, first_at, over)

        self._before = _NEVER
        if retention.keep_for is not None:
            before, slack = int((time.time() - retention.keep_for) * 1e6), int(retention.keep_for * AGE_SLACK * 1e6)
            oldest = np.maximum(first_at, numbers(cohorts, "minute") * MINUTE)
            if (free & self._older(before - slack, oldest, over)).any():
                self._before = before
                due |= free & self._older(before, oldest, over)

        self._full_steps: set[tuple[int, int]] = set()
        self._full_until, self._stepless_rows = _NEVER, 0
        if excess > 0:
            rows = numbers(cohorts, "rows")
            wanted = excess * rows.sum() - rows[due].sum()
            due |= self._plan_size(keys, rows, last_at, free & ~due & ~is_newest, over, wanted)
        self.cohorts: list[Cohort] = list(map(tuple, keys[due].tolist()))
        """Those that may hold such requests."""

    def _by_steps(self, step: Ints, first_at: Ints, last_at: Ints, over: Flags) -> Flags:
        """Not what began after the highest step had ended: the job has gone back without a rewind, and needs it."""
        is_old = (step >= 0) & (step < self._below_step) & (first_at <= self._went_back_at)
        return is_old & (over | (last_at < self._kept_from - self._silence))

    def _older(self, moment: int, last_at: Ints, over: Flags) -> Flags:
        return last_at < moment - np.where(over, 0, self._silence)

    def _plan_size(self, keys: Ints, rows: Ints, last_at: Ints, free: Flags, over: Flags, wanted: float) -> Flags:
        """The oldest whole steps that make up the `wanted` rows. Requests without a step go one by one."""
        if wanted <= 0 or not free.any():
            return np.zeros(len(keys), bool)
        stepless = keys[:, 1] < 0
        group = np.unique(keys[:, :3] * np.where(stepless[:, None], 1, [1, 1, 0]), axis=0, return_inverse=True)[1]
        ended = np.full(len(keys), _NEVER)
        np.maximum.at(ended, group[free], last_at[free])
        order = np.flatnonzero(free)[np.argsort(ended[group[free]], kind="stable")]
        enough = int(np.searchsorted(np.cumsum((rows * over)[order]), wanted))
        self._full_until = int(ended[group[order[min(enough, len(order) - 1)]]])
        chosen = free & (ended[group] <= self._full_until) & self._older(self._full_until + 1, last_at, over)
        self._full_steps = set(map(tuple, keys[chosen & ~stepless, :2].tolist()))
        if (chosen & stepless).any():
            self._stepless_rows = max(int(np.ceil(wanted - rows[chosen & ~stepless].sum())), 1)
        return np.asarray(chosen)

    def is_candidate(self, entries: pa.Table) -> Flags:
        """True for one entry at least of each request in `cohorts`."""
        _, steps, minutes, _ = np.array(self.cohorts).T
        step, minute = numbers(entries, "step"), numbers(entries, "captured_at") // MINUTE
        stepless = (step < 0) & (minute <= minutes[steps < 0].max(initial=_NEVER))
        return np.asarray(among(entries, "kind", [Kind.SEGMENT.value]) & (stepless | np.isin(step, steps[steps >= 0])))

    def select(self, entries: pa.Table, spared: Collection[str]) -> tuple[Flags, pa.Array]:
        """From all entries of some requests: the ones that go, and the ids that the current timeline loses."""
        units = RetentionUnits(entries, self.timeline)
        step, last_at, over = units.step, units.last_at, units.complete | ~units.live | self._finished
        free = units.have_segments & ~units.among(spared)
        due = (units.live & self._by_steps(step, units.first_at, last_at, over)) | self._older(
            self._before, last_at, over
        )
        due &= free
        for_size = free & ~due & self._older(self._full_until + 1, last_at, over)
        places = zip(units.attempt[for_size].tolist(), step[for_size].tolist(), strict=True)
        due[for_size] = [place in self._full_steps for place in places]
        if self._stepless_rows:
            order = np.flatnonzero(for_size & (step < 0))
            order = order[np.argsort(last_at[order], kind="stable")]
            due[order[: np.searchsorted(np.cumsum(units.rows[order]), self._stepless_rows) + 1]] = True
        return units.dropping(due)

    @property
    def takes_all(self) -> bool:
        """Whether a request of these cohorts that `select` leaves is one that cannot go."""
        return not self._stepless_rows
