"""Deleting requests and runs. Both only hide: compaction and gc free the space."""

from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from routelake import validation
from routelake.errors import InputError
from routelake.lake.catalog.inheritance import bequests
from routelake.lake.catalog.merge import column
from routelake.lake.format import commit
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.manifest import Manifest
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import Store
from routelake.lake.write.committer import Committer


def delete_requests(
    snapshot: Snapshot, request_ids: Iterable[str] | None, prefix: str | None, steps: range | None, dry_run: bool
) -> int:
    """A delete names the entries that it saw, so what is written later under the same ids is a new request."""
    if request_ids is None and prefix is None and steps is None:
        raise InputError("delete needs request ids, a prefix or a range of steps")
    begun = datetime.now(UTC)
    ids = None if request_ids is None else frozenset(validation.texts("request_ids", request_ids))
    entries = snapshot.state.everything.live if ids is None else snapshot.state.entries_of(ids)
    entries = pa.concat_tables(of_kind(entries, kind) for kind in (Kind.SEGMENT, Kind.ANNOTATION))
    if prefix is not None:
        entries = entries.filter(pc.starts_with(entries["request_id"], validation.text("prefix", prefix)))
    if steps is not None:
        if not isinstance(steps, range) or steps.step != 1:
            raise InputError(f"steps must be a range without a step of its own, such as range(10, 20), not {steps!r}")
        step = column(snapshot.requests, "step")
        chosen = snapshot.requests["request_id"].filter((step >= max(steps.start, 0)) & (step < steps.stop))
        entries = entries.filter(among(entries, "request_id", chosen.combine_chunks()))
    found = of_kind(entries, Kind.SEGMENT)["request_id"].unique()
    if dry_run:
        return len(found)
    # Also where nothing was found: the requests may be in a spool.
    deletion = Deletion(begun, ids, prefix, steps, frozenset(() if steps is None else found.to_pylist()))
    snapshot.store.put(snapshot.manifest.keys.new_deletion(begun), deletion.encode())
    if len(entries):
        targets = entries.select(["request_id", *commit.ID_COLUMNS]).rename_columns(
            ["request_id", *commit.TARGET_COLUMNS]
        )
        deletes = targets.append_column("kind", pa.repeat(Kind.DELETE.value, len(targets))).to_pylist()
        Committer(snapshot.store, snapshot.manifest).commit_alone(deletes + bequests(snapshot.state, entries))
    return len(found)


def delete_run(store: Store, manifest: Manifest) -> None:
    """The run is gone when its manifest is. The first tombstone lets gc sweep it, and the second tells its readers."""
    run_keys = manifest.keys
    store.put(run_keys.area("runs") + run_keys.tombstone_name, b"")
    store.delete([run_keys.manifest])
    store.put(run_keys.area("commits") + run_keys.tombstone_name, b"")
