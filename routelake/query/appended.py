"""The rollups and the metrics of a snapshot, from those of an earlier one where commits have only added to them.

In a run that is never compacted, both would otherwise cost all of its commits at each refresh.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.internal import LiveRollups, Snapshot, empty_snapshot
from routelake.query.file_cache import FileCache
from routelake.query.rollup_shares import RollupFile

Value = TypeVar("Value")


class Appended(Generic[Value]):
    """`extend(value, earlier, new, later)` gives None where the commits of `new` change what was there."""

    def __init__(
        self, make: Callable[[Snapshot], Value], extend: Callable[[Value, Snapshot, Snapshot, Snapshot], Value | None]
    ) -> None:
        self._make, self._extend = make, extend
        self._known: tuple[Snapshot, Value] | None = None
        self._lock = threading.Lock()

    def at(self, snapshot: Snapshot) -> Value:
        with self._lock:
            value = None
            if self._known and (new := _new_commits(self._known[0], snapshot)):
                value = self._extend(self._known[1], self._known[0], new, snapshot)
            self._known = snapshot, self._make(snapshot) if value is None else value
            return self._known[1]


def _new_commits(earlier: Snapshot, later: Snapshot) -> Snapshot | None:
    """As a run of their own, unless there was a checkpoint, a rewind or a delete."""
    old, new = earlier.state, later.state
    commits = new.commits[len(old.commits) :]
    if old.checkpoint is not new.checkpoint or old.timeline != new.timeline or len(old.commits) > len(new.commits):
        return None
    if any(Kind.DELETE in item.kinds for item in commits):
        return None
    state = empty_snapshot(later.store, later.manifest).state.after(commits).under(new.timeline)
    return Snapshot(later.store, later.manifest, later.fetcher, state)


def more_metrics(metrics: pa.Table, earlier: Snapshot, new: Snapshot, later: Snapshot) -> pa.Table | None:
    added = new.state.metrics
    same_steps = metrics.filter(pc.is_in(metrics["step"], added["step"].combine_chunks()))
    if len(same_steps.join(added, ["step", "name"], join_type="left semi", use_threads=False)):
        return None
    return pa.concat_tables([metrics, added]).combine_chunks()


@dataclass(frozen=True)
class Rollups:
    steps: pa.Table  # each rollup_file that may count anything, with each step
    files: dict[str, RollupFile]


def rollups_of(cache: FileCache, snapshot: Snapshot) -> Rollups:
    live = LiveRollups(snapshot)

    def file(key: str) -> RollupFile:
        identity: Hashable = key, live.corrections(key)
        return RollupFile(identity, partial(cache.fetched, identity, partial(live.read, key)))

    return Rollups(live.steps, {key: file(key) for key in live.steps["rollup_file"].unique().to_pylist()})


def more_rollups(cache: FileCache, old: Rollups, earlier: Snapshot, new: Snapshot, later: Snapshot) -> Rollups | None:
    """Only if the new segments are of new requests, which have no parent and no child."""
    entries = new.state.everything
    segments = of_kind(pa.concat_tables([entries.live, entries.superseded]), Kind.SEGMENT)
    request_ids = segments["request_id"].unique()
    before = of_kind(pa.concat_tables(earlier.state.all_entries_of(later.changed_since(earlier) or ())), Kind.SEGMENT)
    is_kin = among(before, "request_id", request_ids) | among(before, "parent", request_ids)
    if is_kin.any() or segments["parent"].null_count < len(segments):
        return None
    added = rollups_of(cache, new)
    if not old.files.keys().isdisjoint(added.files):
        return None
    return Rollups(pa.concat_tables([old.steps, added.steps]).combine_chunks(), old.files | added.files)
