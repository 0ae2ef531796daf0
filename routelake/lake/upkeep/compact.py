"""Compaction: writes new files beside the old, then publishes the next checkpoint with one conditional put.

It goes in rounds of bounded memory, each with a checkpoint of its own. One is enough unless much has piled up.
"""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.unfinished import unfinished_heads
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.ledger import Ledger, numbers
from routelake.lake.format.manifest import Manifest
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.upkeep import compaction_round, hot_removal
from routelake.lake.upkeep.compaction_round import Goal, Progress, Round
from routelake.lake.upkeep.retention import AGE_SLACK, Cohort, Retention
from routelake.lake.upkeep.task_runner import TaskRunner


@dataclass(frozen=True, kw_only=True)
class CompactReport:
    commits: int  # taken into the checkpoint
    files_before: int  # token files
    files_after: int
    expired_requests: int


def compact(
    store: Store, manifest: Manifest, keep_steps: int | None, dry_run: bool, run_tasks: TaskRunner
) -> CompactReport:
    goal = Goal(Retention(keep_steps), thorough=True, rollups_to_check=sys.maxsize, dry_run=dry_run)
    return Compactor(store, manifest, run_tasks, bounded=not dry_run).compact(goal)


class Compactor:
    """It remembers what need not be read again, and what its last compaction found."""

    def __init__(self, store: Store, manifest: Manifest, run_tasks: TaskRunner, bounded: bool = True) -> None:
        self._store, self._run_tasks = store, run_tasks
        bounded &= manifest.format_version > 1  # in version 1, each round would write all entries again
        self._catalog = Catalog(store, manifest, compaction_round.ENTRIES_IN_MEMORY if bounded else math.inf)
        self._ledgers: dict[str, Ledger] = {}
        self.damage: dict[str, str] = {}  # the token files that could not be joined, each with its error
        self._stuck: frozenset[Cohort] = frozenset()  # what retention could not drop, and until when that holds
        self._stuck_while, self._stuck_until = (-1, -1), 0.0
        self.checkpoint_number = 0
        self.bytes_in_use = 0
        self.highest_dropped_step = -1

    @property
    def format_version(self) -> int:
        return self._catalog.manifest.format_version

    def compact(self, goal: Goal, should_stop: Callable[[], bool] = lambda: False) -> CompactReport:
        """Whoever loses the race for a checkpoint starts that round again."""
        progress, commits, expired, saved = Progress(), 0, 0, 0
        while True:
            outcome = self._round(replace(goal, damaged_files=self.damage), progress)
            if outcome is None:
                continue
            done, num_commits = outcome
            dropped = of_kind(done.dropped, Kind.SEGMENT)
            commits, expired = commits + num_commits, expired + len(dropped["request_id"].unique())
            saved += int(done.files_before - done.files_after)
            self.highest_dropped_step = int(numbers(dropped, "step").max(initial=self.highest_dropped_step))
            if goal.dry_run or not done.leaves_work() or should_stop():
                self.bytes_in_use, after = done.bytes_in_use(), int(done.files_after)
                return CompactReport(
                    commits=commits, files_before=after + saved, files_after=after, expired_requests=expired
                )
            progress, goal = done.progress, replace(goal, rollups_to_check=0)
            del outcome, done, dropped
            pa.default_memory_pool().release_unused()

    def _look(self) -> Snapshot:
        state = self._catalog.refresh()
        self.checkpoint_number = state.checkpoint_number
        return Snapshot(self._store, self._catalog.manifest, Fetcher(self._store), state)

    def _round(self, goal: Goal, progress: Progress) -> tuple[Round, int] | None:
        """With the number of commits that it covered. None if it is to be tried again."""
        earlier = self._look()
        number = _next_number(earlier, goal.dry_run)
        snapshot = self._look()
        # A delete that was made before a segment we see may have been missed by the look that found the segment, but
        # not by the next. So what only the second look found is left for a later compaction to resolve.
        in_flux = snapshot.changed_since(earlier)
        if in_flux is None or snapshot.state.checkpoint_number != earlier.state.checkpoint_number:
            return None
        state = snapshot.state
        is_idle = not state.commits and (state.checkpoint_number, state.attempt) == self._stuck_while
        if is_idle and time.monotonic() < self._stuck_until:  # or each pass would search the catalog in vain
            progress = replace(progress, stuck=progress.stuck | self._stuck)
        else:
            self._stuck_until = time.monotonic() + (goal.retention.keep_for or math.inf) * AGE_SLACK
        planned = None
        try:
            planned = Round(snapshot, goal, progress, in_flux, self._ledgers)
            head = None if goal.dry_run else planned.write(number, self._run_tasks)
        except (FormatError, MissingObjectError) as error:
            if self._look().state.checkpoint_number != snapshot.state.checkpoint_number:
                return None  # another compaction won, and gc has removed what we were reading
            joined = [file.key for join in planned.joins for file in join] if planned and not goal.thorough else []
            if not (blamed := [key for key in joined if key in str(error)]):
                raise
            self.damage |= dict.fromkeys(blamed, str(error))  # retention must go on, or the lake would only grow
            return None
        if head is not None:
            store, manifest = snapshot.store, snapshot.manifest
            store.put_if_absent(manifest.keys.checkpoint(number), head.encode(manifest.version))
            hot_removal.remove_entries(store, manifest.uid, planned.dropped)
            published = self._look().state.checkpoint  # the put's answer is not enough: gc frees old numbers
            if not published or head.identity not in (published.head.identity, published.head.previous):
                return None
        self._stuck = frozenset() if in_flux or (head and head.waiting) else planned.progress.stuck
        self._stuck_while = number if head else state.checkpoint_number, state.attempt
        return planned, len(snapshot.state.commits)


def _next_number(snapshot: Snapshot, dry_run: bool) -> int:
    """Unfinished heads are skipped. One may yet be finished, so it gets a mark that keeps gc from relying on it."""
    store, run_keys = snapshot.store, snapshot.manifest.keys
    number = snapshot.state.checkpoint_number + 1
    while unfinished_heads(store, run_keys, [number]):
        if not dry_run:
            store.put(run_keys.skipped(number), b"")
        number += 1
    return number
