"""Garbage collection: removes our own files once nothing has referred to them for a grace period.

Only the grace period depends on a clock. Whether a file can still become visible never does: a writer is fenced before
its uncommitted files go, and a compaction's files go only when their checkpoint's number is taken.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from routelake.lake.catalog.checkpoint_reader import Checkpoint
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.format import commit, keys
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.commit import Kind
from routelake.lake.format.keys import RunKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store, StoredObject
from routelake.lake.store.files import is_temporary
from routelake.lake.threads import parallel_map


@dataclass(frozen=True, kw_only=True)
class GcReport:
    files: tuple[str, ...]  # removed, or to be removed in a dry run; relative to the lake
    nbytes: int


def collect(store: Store, folders: list[str], grace: float, dry_run: bool) -> GcReport:
    """Collect in these folders of runs, deleted runs included."""
    cutoff = time.time() - grace
    garbage: list[StoredObject] = []
    for folder in folders:
        # Tombstones are listed first: one that stands beside its run's manifest is from a delete that was cut short.
        markers = store.list_objects(f"{keys.RUNS}{folder}/")
        manifest = read_manifest(store, folder)
        areas = [f"{area}/{folder}/" for area in (*keys.DATA_AREAS, "commits")]
        objects = [item for listing in parallel_map(store.list_objects, areas) for item in listing]
        found = [item for item in objects + markers if is_temporary(item.key) and item.modified <= cutoff]
        for marker in markers:
            uid = keys.parse_tombstone(marker.key.rpartition("/")[2])
            if uid and marker.modified <= cutoff and (manifest is None or manifest.uid != uid):
                dead = RunKeys(folder, uid)
                remains = [item for item in objects if dead.owns(item.key)]
                if remains and not dry_run:
                    store.put(dead.area("commits") + dead.tombstone_name, b"")
                found += remains
        if manifest and manifest.keys.folder == folder:  # or the catalog would not be that of these files
            found += _in_run(
                store, manifest, [item for item in objects if manifest.keys.owns(item.key)], cutoff, dry_run
            )
        if not dry_run:
            store.delete([item.key for item in found])
        garbage += found
    return GcReport(files=tuple(item.key for item in garbage), nbytes=sum(item.size for item in garbage))


def _in_run(
    store: Store, manifest: Manifest, objects: list[StoredObject], cutoff: float, dry_run: bool
) -> list[StoredObject]:
    catalog = Catalog(store, manifest)
    cursors = _fence_idle(store, manifest.keys, catalog, objects, cutoff, dry_run)
    # A reader may hold any state of the last grace period. All of those descend from `base`.
    number = max((keys.parse_checkpoint(item.key) or 0 for item in objects if item.modified <= cutoff), default=0)
    covered: Mapping[str, Cursor] = {}
    referred: set[str] = set()
    if number:
        try:
            base = catalog.read_checkpoint(number)
            covered, referred = base.head.cursors, _files_of(base)
        except MissingObjectError:
            if catalog.refresh().checkpoint_number == number:
                raise
            return []  # another gc is further on
    newest_writer = max(cursors, default="")

    def is_garbage(key: str) -> bool:
        if place := keys.parse_commit(key):
            writer, sequence = place
            cursor = cursors.get(writer, Cursor())
            # A fence must stop its writer for ever, and new writers number themselves after the newest.
            stays = sequence == cursor.next_sequence - 1 and (cursor.fenced or writer == newest_writer)
            return sequence < covered.get(writer, Cursor()).next_sequence and not stays
        if place := keys.parse_writers_file(key):
            writer, sequence = place
            cursor = cursors.get(writer, Cursor())
            never_committed = cursor.sealed and sequence >= cursor.next_sequence - cursor.fenced
            return never_committed or (sequence < covered.get(writer, Cursor()).next_sequence and key not in referred)
        if owner := keys.parse_checkpoints_file(key):
            return owner <= number and key not in referred
        return (keys.parse_checkpoint(key) or number) < number

    return [item for item in objects if item.modified <= cutoff and is_garbage(item.key)]


def _fence_idle(
    store: Store, run_keys: RunKeys, catalog: Catalog, objects: list[StoredObject], cutoff: float, dry_run: bool
) -> Mapping[str, Cursor]:
    """Seal the writers that have written nothing since `cutoff`, and return all cursors as they are after that."""
    state = catalog.refresh()
    active, writers = set(), set(state.checkpoint.head.cursors if state.checkpoint else ())
    for item in objects:
        if place := keys.parse_commit(item.key) or keys.parse_writers_file(item.key):
            writers.add(place[0])
            if item.modified > cutoff:
                active.add(place[0])
    idle = [writer for writer in writers - active if not state.cursor(writer).sealed]
    if dry_run:
        return {**state.cursors, **{w: Cursor(state.cursor(w).next_sequence + 1, True, True) for w in idle}}

    def fence(writer: str) -> None:
        sequence = state.cursor(writer).next_sequence
        store.put_if_absent(run_keys.commit(writer, sequence), commit.encode(writer, sequence, [{"kind": Kind.FENCE}]))

    parallel_map(fence, idle)
    return catalog.refresh().cursors


def _files_of(checkpoint: Checkpoint) -> set[str]:
    head = checkpoint.head
    token_files = checkpoint.read(pa.schema([commit.SCHEMA.field("file")]))["file"].unique().to_pylist()
    return {head.entries.file, *token_files, *(rollup.key for rollup in head.rollups)}
