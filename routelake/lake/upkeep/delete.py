"""Deleting requests, abandoned attempts and runs. All only hide: compaction and gc free the space."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake import validation
from routelake.errors import InputError
from routelake.lake.catalog.inheritance import bequests
from routelake.lake.catalog.liveness import Entries, sort_out
from routelake.lake.catalog.merge import column
from routelake.lake.format import commit
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.manifest import Manifest
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import Store
from routelake.lake.upkeep import hot_removal
from routelake.lake.write.committer import Committer


@dataclass(frozen=True)
class Conditions:
    """One that was not given is None."""

    request_ids: frozenset[str] | None
    prefix: str | None
    steps: range | None

    @classmethod
    def checked(cls, request_ids: Iterable[str] | None, prefix: str | None, steps: range | None) -> "Conditions":
        if steps is not None and (not isinstance(steps, range) or steps.step != 1):
            raise InputError(f"steps must be a range without a step of its own, such as range(10, 20), not {steps!r}")
        ids = None if request_ids is None else frozenset(validation.texts("request_ids", request_ids))
        return cls(ids, None if prefix is None else validation.text("prefix", prefix), steps)

    def named_in(self, snapshot: Snapshot) -> Entries:
        """All entries of the requests whose ids meet the conditions."""
        state = snapshot.state
        entries = state.everything if self.request_ids is None else state.all_entries_of(self.request_ids)
        if self.prefix is None:
            return entries
        return Entries(*(table.filter(pc.starts_with(table["request_id"], self.prefix)) for table in entries))

    def in_steps(self, table: pa.Table) -> NDArray[np.bool_]:
        step = column(table, "step")
        if self.steps is None:
            return np.ones(len(step), bool)
        return np.asarray((step >= max(self.steps.start, 0)) & (step < self.steps.stop))


def delete_requests(snapshot: Snapshot, conditions: Conditions, dry_run: bool) -> int:
    """A delete names the live entries that it saw, so what is written later under the same ids is a new request."""
    if conditions == Conditions(None, None, None):
        raise InputError("delete needs request ids, a prefix, a range of steps or an attempt")
    begun, steps = datetime.now(UTC), conditions.steps
    entries = conditions.named_in(snapshot).live
    entries = pa.concat_tables(of_kind(entries, kind) for kind in (Kind.SEGMENT, Kind.ANNOTATION))
    if steps is not None:
        chosen = snapshot.requests["request_id"].filter(conditions.in_steps(snapshot.requests))
        entries = entries.filter(among(entries, "request_id", chosen.combine_chunks()))
    found = of_kind(entries, Kind.SEGMENT)["request_id"].unique()
    if not dry_run:
        # Also where nothing was found: the requests may be in a spool.
        in_steps = frozenset(() if steps is None else found.to_pylist())
        deletion = Deletion(begun, conditions.request_ids, conditions.prefix, steps, in_steps)
        snapshot.store.put(snapshot.manifest.keys.new_deletion(begun), deletion.encode())
        _hide(snapshot, entries)
        _remove_from_hot_tier(snapshot, conditions, in_steps)
    return len(found)


def _remove_from_hot_tier(snapshot: Snapshot, conditions: Conditions, in_steps: frozenset[str]) -> None:
    store, uid, prefix = snapshot.store, snapshot.manifest.uid, conditions.prefix or ""
    if (ids := conditions.request_ids if conditions.steps is None else in_steps) is None:
        hot_removal.remove_prefix(store, uid, prefix)
    else:
        hot_removal.remove_requests(store, uid, [name for name in ids if name.startswith(prefix)])


def delete_superseded(snapshot: Snapshot, attempt: int, conditions: Conditions, dry_run: bool) -> int:
    """What the run still has of that attempt, the steps before its rewind, is left alone."""
    state, name = snapshot.state, snapshot.manifest.name
    if attempt >= state.attempt:
        raise InputError(f"attempt {attempt} of run {name!r} is not abandoned: the run is at attempt {state.attempt}")
    live, _, superseded = conditions.named_in(snapshot)
    is_ours = column(superseded, "attempt") == attempt
    is_annotation = among(superseded, "kind", [Kind.ANNOTATION.value])
    doomed = is_ours & conditions.in_steps(superseded)
    found = of_kind(superseded.filter(doomed), Kind.SEGMENT)["request_id"].unique()
    if not dry_run:
        doomed |= is_ours & is_annotation & among(superseded, "request_id", found)
        # A later attempt's annotation goes too, if only these segments show that it is superseded.
        left = sort_out([of_kind(live, Kind.SEGMENT), superseded.filter(~doomed)], state.timeline)
        _hide(snapshot, pa.concat_tables([superseded.filter(doomed), of_kind(left.live, Kind.ANNOTATION)]))
    return len(found)


def _hide(snapshot: Snapshot, entries: pa.Table) -> None:
    if len(entries):
        targets = entries.select(["request_id", *commit.ID_COLUMNS]).rename_columns(
            ["request_id", *commit.TARGET_COLUMNS]
        )
        deletes = targets.append_column("kind", pa.repeat(Kind.DELETE.value, len(targets))).to_pylist()
        Committer(snapshot.store, snapshot.manifest).commit_alone(deletes + bequests(snapshot.state, entries))


def delete_run(store: Store, manifest: Manifest) -> None:
    """The run is gone when its manifest is. The first tombstone lets gc sweep it, and the second tells its readers."""
    run_keys = manifest.keys
    store.put(run_keys.area("runs") + run_keys.tombstone_name, b"")
    store.delete([run_keys.manifest])
    store.put(run_keys.area("commits") + run_keys.tombstone_name, b"")
    hot_removal.remove_prefix(store, manifest.uid)
