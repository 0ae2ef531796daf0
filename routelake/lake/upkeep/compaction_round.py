"""One round of compaction: from a snapshot to the head of the next checkpoint, with all the files that it names."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.merge import Flags
from routelake.lake.catalog.state import CatalogState, named_requests
from routelake.lake.format import checkpoint, commit, keys
from routelake.lake.format.checkpoint import Head, RollupFile
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.ledger import Ledger, Mark, numbers
from routelake.lake.format.token_file import TokenFile
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.upkeep import compact_catalog, compact_parts, compact_rollups, compact_tokens
from routelake.lake.upkeep.compact_children import Binding
from routelake.lake.upkeep.gc_replaced import covered_commits
from routelake.lake.upkeep.join_plan import FileInfo, is_held, live_shares, plan_joins
from routelake.lake.upkeep.retention import Cohort, Expiry, Retention
from routelake.lake.upkeep.task_runner import TaskRunner
from routelake.lake.upkeep.working_set import WorkingSet, texts

ENTRIES_IN_MEMORY = 100_000  # that a round takes from commits, for retention, and for joins: about so many each

_REQUESTS_AT_ONCE = 2048
_FILLED_TO = 0.95  # of a limit of size, once it has been reached
_NO_HEAD = Head(cursors={}, finished=False, unsettled=[], rollups=[])


@dataclass(frozen=True)
class Goal:
    retention: Retention
    thorough: bool  # leave no small file and no dead row, whatever that costs
    rollups_to_check: int = 0
    dry_run: bool = False
    damaged_files: Collection[str] = ()  # token files to leave as they are


@dataclass(frozen=True)
class Progress:
    """How far retention has come in the rounds of one compaction."""

    after: str = ""  # the request id from which its search goes on
    expiry: Expiry | None = None  # what that search is for
    stuck: frozenset[Cohort] = frozenset()  # what is left of these cannot go


def _only_unsettled(snapshot: Snapshot, request_ids: Iterable[str]) -> Snapshot:
    """So that the conflicts of a run's past are not read again by every round."""
    state = snapshot.state
    if not state.checkpoint or not state.checkpoint.head.parts:
        return snapshot
    narrowed = CatalogState(state.checkpoint.for_compaction(list(request_ids))).after(state.commits, state.partial)
    return Snapshot(snapshot.store, snapshot.manifest, snapshot.fetcher, narrowed.under(state.timeline))


def _latest(*moments: datetime | None) -> datetime | None:
    return max(filter(None, moments), default=None)


class Round:
    """Making it plans the work, and `write` does it. The requests `in_flux` are neither settled nor dropped."""

    def __init__(
        self, snapshot: Snapshot, goal: Goal, progress: Progress, in_flux: set[str], ledgers: dict[str, Ledger]
    ) -> None:
        self._state = state = snapshot.state
        self._old = self._head = old = state.checkpoint.head if state.checkpoint else _NO_HEAD
        self._goal, self.progress = goal, progress
        self._partial = state.partial
        has_one_file = snapshot.manifest.format_version == 1 or old.entries is not None
        self._thorough = has_one_file or (goal.thorough and not state.partial)
        self._at_most = np.inf if goal.dry_run else ENTRIES_IN_MEMORY
        reviewed = old.unsettled if self._thorough or old.attempt != state.attempt else old.waiting
        reviewed = [] if self._partial and old.attempt == state.attempt else reviewed  # they would only wait on
        self._snapshot = _only_unsettled(snapshot, reviewed)
        self._work = work = WorkingSet(self._snapshot, ledgers)
        self.files_before = np.count_nonzero(numbers(work.ledger().files, "segments") > 0)

        inherited = self._snapshot.inheritance.references
        if len(inherited):  # without them, retention would find children incomplete
            work.entries = pa.concat_tables([work.entries, inherited])
        self.dropped: pa.Table = commit.EMPTY
        expired = set() if self._partial else self._expire(in_flux)
        if expired.intersection(old.unsettled).difference(reviewed):
            self._snapshot = _only_unsettled(snapshot, expired.intersection(old.unsettled).union(reviewed))
        self._settle(in_flux, expired)

        files = work.ledger().files
        unused = files["file"].filter(numbers(files, "segments") <= 0).to_pylist()
        self._replaced = [key for key in unused if not is_held(key, state.cursors)]
        work.mark(self._replaced, Mark.REPLACED)
        self._joins_are_left = False
        self.joins = [] if self.progress.after else self._plan_joins()
        in_use = np.count_nonzero(numbers(files, "segments") > 0)
        self.files_after = in_use - sum(len(join) - 1 for join in self.joins)

    def write(self, number: int, run_tasks: TaskRunner) -> Head | None:
        """None if it would say nothing new."""
        snapshot, state, old, work = self._snapshot, self._state, self._old, self._work
        live_rollups = LiveRollups(snapshot, self._spared, self._unbound)
        damaged = compact_rollups.damaged_rollups(old.rollups, live_rollups, self._goal.rollups_to_check)
        beyond = compact_rollups.beyond_limit(old.rollups, work.ledger().cohorts, self._goal.retention.keep_bytes)
        if not (self._has_changes() or damaged or beyond or number > state.checkpoint_number + 1):
            return None

        covered_until = _latest(
            old.covered_until, pc.max(work.entries["captured_at"].filter(self._is_segment())).as_py()
        )
        covered_until = _latest(covered_until, pc.max(work.committed["captured_at"]).as_py())
        counted = pa.concat_tables([work.entries, self._counted_no_more]).select(["step", "rollup_file"])
        by_step = counted.sort_by([("step", "ascending"), ("rollup_file", "ascending")])["rollup_file"]
        known = {file.key for file in old.rollups}
        rollups, moves = compact_rollups.merge_rollups(
            snapshot,
            live_rollups,
            [file for file in old.rollups if file.key not in beyond],
            [key for key in by_step.unique().drop_null().to_pylist() if key not in known],
            covered_until,
            texts(self._counted_no_more, "rollup_file"),
            damaged,
            number,
            self._thorough,
            self._goal.retention.keep_bytes,
        )
        self._join(number, run_tasks)
        head = Head(
            cursors=state.cursors,
            finished=state.finished,
            attempt=state.attempt,
            unsettled=sorted(self._spared),
            waiting=sorted(self._waiting),
            rollups=rollups,
            newest_expired=_latest(
                old.newest_expired, pc.max(of_kind(self.dropped, Kind.SEGMENT)["captured_at"]).as_py()
            ),
            covered_until=covered_until,
            previous=old.identity if state.checkpoint else None,
            **(self._write_entries if snapshot.manifest.format_version == 1 else self._write_part)(number, moves),
        )
        replaced = {*self._replaced, *known, *texts(work.committed, "rollup_file")}
        replaced.update(state.checkpoint.files if state.checkpoint else ())
        replaced -= {*(file.key for file in rollups), *(key for part in head.parts for key in part.keys)}
        replaced.update(covered_commits(snapshot.manifest.keys, old.cursors, state.cursors))
        self._head = replace(head, replaced=sorted(replaced), written_at=datetime.now(UTC))
        return self._head

    def leaves_work(self) -> bool:
        """Whether another round has more to do than what has been committed meanwhile."""
        if self._partial or self.progress.after or self._joins_are_left:
            return True
        return self._goal.retention.keep_bytes is not None and bool(self._expiry().cohorts)

    def bytes_in_use(self) -> int:
        files = self._work.ledger().files
        return int(numbers(files, "file_size")[numbers(files, "segments") > 0].sum()) + self._overhead()

    def _overhead(self) -> int:
        head = self._head
        entries = head.entries.file_size if head.entries else sum(part.size for part in head.parts)
        return entries + sum(file.size for file in head.rollups)

    def _room(self) -> int | None:
        """For token files."""
        return None if self._goal.retention.keep_bytes is None else self._goal.retention.keep_bytes - self._overhead()

    def _expiry(self) -> Expiry:
        ledger, limit, excess = self._work.ledger(), self._goal.retention.keep_bytes, 0.0
        if limit is not None:
            # Retention frees the catalog along with the tokens. Rollups have a limit of their own.
            rollups = sum(file.size for file in self._head.rollups)
            room = limit - min(rollups, compact_rollups.SHARE_OF_LIMIT * limit)
            if self.bytes_in_use() - rollups > room:
                tokens = float((numbers(ledger.files, "file_size") * live_shares(ledger.files)).sum())
                excess = 1 - _FILLED_TO * room / max(tokens + self._overhead() - rollups, 1)
        state = self._state
        return Expiry(self._goal.retention, ledger.cohorts, state.timeline, state.finished, excess, self.progress.stuck)

    def _expire(self, in_flux: set[str]) -> set[str]:
        """Drop what is past the limits, and return the ids that the current timeline has lost."""
        work, progress = self._work, self.progress
        if self._goal.retention == Retention():
            return set()
        if not progress.after or not progress.expiry or progress.expiry.timeline != self._state.timeline:
            self.progress = progress = Progress(expiry=self._expiry(), stuck=progress.stuck)
        if not (expiry := progress.expiry) or not expiry.cohorts:
            return set()
        parts = work.parts_with_cohorts(expiry.cohorts)
        found, after = work.find(parts, expiry.is_candidate, progress.after, self._at_most)
        held = work.entries["request_id"].filter(expiry.is_candidate(work.entries)).combine_chunks()
        in_question = among(work.entries, "request_id", held)
        pool = pa.concat_tables([work.entries.filter(in_question), found])
        goes, expired = expiry.select(pool, in_flux)
        self.dropped = pool.filter(goes)
        if len(self.dropped):
            others, is_touched = work.entries.filter(~in_question), texts(self.dropped, "request_id")
            work.take(found.filter(among(found, "request_id", is_touched)))
            left = pool.filter(~goes)
            work.entries = pa.concat_tables([others, left.filter(among(left, "request_id", work.ids))])
            work.mark(texts(self.dropped, "file"), Mark.EXPIRED_ROWS)

        is_done = not after and (expiry.takes_all or not len(self.dropped))
        self.progress = Progress(after, expiry, progress.stuck.union(expiry.cohorts if is_done else ()))
        return set(expired.to_pylist())

    def _settle(self, in_flux: set[str], expired: set[str]) -> None:
        """Write down the merge of the live requests, but for those that are spared: their overlaps stay."""
        snapshot, work = self._snapshot, self._work
        merged = snapshot.merged_unsettled
        changed = [name for name in compact_catalog.changed_requests(merged) if name not in expired]
        joined = [name for name in compact_catalog.joined_requests(merged) if name not in expired]
        conflicts: set[str] = set()  # their segments must stay readable one by one
        for first in range(0, len(joined), _REQUESTS_AT_ONCE):
            conflicts |= snapshot.conflicts(joined[first : first + _REQUESTS_AT_ONCE])
        binding = Binding(snapshot, in_flux, self.dropped, conflicts)
        self._waiting, self._unbound = in_flux.intersection(changed) | binding.waiting, binding.unbound
        spared = self._waiting | conflicts
        if snapshot.manifest.format_version > 1:
            spared |= compact_catalog.open_to_rewinds(merged) - expired
        reviewed = snapshot.state.checkpoint.head.unsettled if snapshot.state.checkpoint else []
        untouched = set(self._old.unsettled).difference(reviewed, named_requests(self._state.commits))
        self._spared = spared | untouched
        self._waiting |= untouched.intersection(self._old.waiting)

        resolved, stale = compact_catalog.resolve_overlaps(merged, spared)
        is_expired, entries = among(resolved, "request_id", expired), work.entries
        is_live = self._state.timeline.holds(numbers(entries, "attempt"), numbers(entries, "step"))
        is_resolved = (
            self._is_segment() & is_live & among(entries, "request_id", resolved["request_id"].combine_chunks())
        )
        work.entries = binding.applied_to(
            pa.concat_tables([entries.filter(~is_resolved), resolved.filter(~is_expired)])
        )
        work.mark(stale, Mark.STALE_ROWS)
        self._counted_no_more = pa.concat_tables(
            [self.dropped, resolved.filter(is_expired), binding.dropped_references]
        )

    def _is_segment(self) -> Flags:
        return among(self._work.entries, "kind", [Kind.SEGMENT.value])

    def _plan_joins(self) -> list[list[FileInfo]]:
        state, files = self._state, self._work.ledger().files
        finished = state.finished and not self._partial
        manifest, damaged = self._snapshot.manifest, self._goal.damaged_files
        room = None if self._partial else self._room()
        joins = plan_joins(files, manifest, state.cursors, self._thorough, finished, room, damaged)
        if self._work.parts:
            segments = np.cumsum([sum(file.segments for file in join) for join in joins])
            count = int(np.searchsorted(segments, self._at_most + len(self._work.committed))) + 1
            self._joins_are_left, joins = count < len(joins), joins[:count]
        return joins

    def _join(self, number: int, run_tasks: TaskRunner) -> None:
        if not self.joins:
            return
        work, old_files = self._work, [file.key for join in self.joins for file in join]
        wanted = pa.array(old_files, pa.string())
        work.take(work.find(work.parts_with_files(old_files), lambda rows: among(rows, "file", wanted))[0])
        moves = among(work.entries, "file", wanted)
        segments = work.entries.filter(moves).combine_chunks()
        rows = compact_tokens.rows_by_file(segments)
        joins = [
            compact_tokens.Join(keys.partition_of(join[0].key), len(join), np.concatenate([rows[f.key] for f in join]))
            for join in self.joins
        ]
        segments = compact_tokens.rewrite(self._snapshot, segments, joins, number, run_tasks)
        work.entries = pa.concat_tables([work.entries.filter(~moves), segments])
        work.note(Ledger.written(segments))
        work.mark(old_files, Mark.REPLACED)
        self._replaced += old_files

    def _has_changes(self) -> bool:
        state, old, work = self._state, self._old, self._work
        if state.commits or self.joins or len(self.dropped) or self._replaced or work.ledger_was_lost:
            return True
        if self._spared != set(old.unsettled) or self._snapshot.manifest.format_version == 1:
            return self._spared != set(old.unsettled)
        is_outdated = old.entries is not None or old.attempt != state.attempt or self._waiting != set(old.waiting)
        return state.checkpoint is not None and (is_outdated or self._parts_to_keep(0) < len(old.parts) - 1)

    def _parts_to_keep(self, new_entries: int) -> int:
        catching_up = bool(self._partial or self.progress.after or self._joins_are_left)
        if self._work.ledger_was_lost or (self._thorough and not catching_up):
            return 0
        return compact_parts.parts_to_keep(self._work.parts, new_entries, catching_up)

    def _write_part(self, number: int, moves: dict[str, RollupFile]) -> dict[str, Any]:
        work, snapshot = self._work, self._snapshot
        gone = compact_parts.gone_rows(texts(work.before, "request_id") - texts(work.entries, "request_id"))
        rows = pa.concat_tables([compact_parts.stored_rows(work.entries, moves), gone])
        kept = self._parts_to_keep(len(rows) + len(work.metrics))
        metrics, base = compact_parts.stored_rows(work.metrics, {}), self._state.checkpoint
        part = compact_parts.write_part(
            snapshot.store, snapshot.manifest, number, base, kept, rows, metrics, work.ledger(kept)
        )
        return {"parts": [*work.parts[:kept], part]}

    def _write_entries(self, number: int, moves: dict[str, RollupFile]) -> dict[str, Any]:
        """As version 1 has them."""
        manifest, entries = self._snapshot.manifest, self._work.entries
        old = entries["rollup_file"].combine_chunks().dictionary_encode()
        new = pa.array([moves[key].key if key in moves else None for key in old.dictionary.to_pylist()], pa.string())
        entries = commit.with_column(entries, "rollup_file", new.take(old.indices))
        key = manifest.keys.entries_file(manifest.keys.new_checkpoints_stem(number))
        data, first_ids, last_ids = checkpoint.encode_entries(entries, manifest.version)
        self._snapshot.store.put(key, data)
        return {"entries": TokenFile.describe(key, data), "first_ids": first_ids, "last_ids": last_ids}
