"""Garbage collection: removes our own files once nothing has referred to them for a grace period.

Only the grace period depends on a clock. Whether a file can still become visible does not: a writer is fenced before
its uncommitted files go, and a compaction's files go only when their checkpoint's number is taken.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from routelake.errors import NotFoundError, RouteLakeError
from routelake.lake.catalog.checkpoint_reader import Checkpoint, read_checkpoint
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.catalog.state import CatalogState
from routelake.lake.catalog.unfinished import exists
from routelake.lake.format import commit, keys
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.commit import Kind
from routelake.lake.format.keys import RunKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store, StoredObject
from routelake.lake.store.base import is_temporary
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.gc_replaced import last_commit_stays
from routelake.lake.upkeep.join_plan import is_held
from routelake.lake.upkeep.lost_commits import lost_commits
from routelake.lake.write.markers import put_fence

logger = logging.getLogger("routelake")

_LONGEST_PUT = 3600  # seconds. Whatever the grace period, an empty commit may be its live writer's for this long.

Cursors = Mapping[str, Cursor]


@dataclass(frozen=True, kw_only=True)
class GcReport:
    files: tuple[str, ...]  # removed, or to be removed in a dry run; relative to the lake
    nbytes: int


def collect(
    store: Store, folders: list[str], grace: float, dry_run: bool
) -> tuple[GcReport, dict[str, RouteLakeError]]:
    """Collect in these folders of runs, deleted runs included. Also gives the error of each run that had one."""
    cutoff = time.time() - grace
    sizes: dict[str, int] = {}
    failures = {}
    for folder in folders:
        try:
            for garbage in _garbage(store, folder, cutoff, dry_run):
                found = {item.key: item.size for item in garbage if item.key not in sizes}
                if found and not dry_run:
                    store.delete(list(found))
                sizes |= found
        except NotFoundError:
            pass  # deleted meanwhile, so its grace period has just begun
        except RouteLakeError as error:
            failures[keys.run_name(folder)] = error
    return GcReport(files=tuple(sorted(sizes)), nbytes=sum(sizes.values())), failures


def _garbage(store: Store, folder: str, cutoff: float, dry_run: bool) -> Iterator[list[StoredObject]]:
    """In rounds, each to be removed before the next. What needs no put comes first, since the disk may be full."""
    # Tombstones are listed first: one that stands beside its run's manifest is from a delete that was cut short.
    markers = store.list_objects(f"{keys.RUNS}{folder}/")
    manifest = read_manifest(store, folder)
    areas = [f"{area}/{folder}/" for area in (*keys.DATA_AREAS, keys.BOOKKEEPING, "commits")]
    objects = [item for listing in parallel_map(store.list_objects, areas) for item in listing]
    temporary = [item for item in objects + markers if is_temporary(item.key) and item.modified <= cutoff]
    yield [item for item in temporary if not keys.parse_writers_folder(item.key)]
    for marker in markers:
        uid = keys.parse_tombstone(marker.key.rpartition("/")[2])
        if uid and marker.modified <= cutoff and (manifest is None or manifest.uid != uid):
            dead = RunKeys(folder, uid)
            remains = [item for item in objects if dead.owns(item.key)]
            yield [item for item in remains if not item.key.startswith(dead.area("commits"))]
            for_readers = dead.area("commits") + dead.tombstone_name
            if remains and not dry_run and all(item.key != for_readers for item in objects):
                store.put(for_readers, b"")
            yield remains
    if manifest and manifest.keys.folder == folder:  # or the catalog would not be that of these files
        yield from _LiveRun(store, manifest, objects, cutoff).garbage(dry_run)
    yield temporary  # only now: a writer's folder must not vanish before its fence is there, or it would look lost


class _LiveRun:
    def __init__(self, store: Store, manifest: Manifest, objects: list[StoredObject], cutoff: float) -> None:
        self._store, self._manifest, self._keys, self._cutoff = store, manifest, manifest.keys, cutoff
        self._objects = {item.key: item for item in objects if manifest.keys.owns(item.key)}
        self._folders = {keys.parse_writers_folder(item.key) for item in objects if is_temporary(item.key)}
        self._catalog = Catalog(store, manifest)
        self._revision = max(filter(keys.parse_revision, self._objects), default="")
        markers = sorted(filter(None, map(keys.parse_marker, self._objects)))
        self._old_markers = {self._keys.marker(*one) for one, later in pairwise(markers) if one[0] == later[0]}
        self._number = 0
        self._covered: Cursors = {}
        self._referred: set[str] = set()

    def garbage(self, dry_run: bool) -> Iterator[list[StoredObject]]:
        lost = lost_commits(self._store, self._keys, self._objects, lambda: self._catalog.refresh().cursors)
        for message in lost.values():
            logger.warning("gc keeps the files of a writer whose commits are lost: %s", message)
        state = self._catalog.refresh()
        cursors = state.cursors
        try:
            if base := self._base():
                self._number, self._covered, self._referred = base.number, base.head.cursors, _files_of(base)
        except MissingObjectError:
            if self._catalog.refresh().checkpoint_number <= self._number:
                raise
            return  # another gc is further on
        unused = self._unused(cursors)
        # Old heads go first: readers fall back on one only while all that it needs is there.
        yield [item for item in unused if keys.parse_checkpoint(item.key)]
        yield unused
        fences = {writer: state.cursor(writer).next_sequence for writer in self._idle_writers(state).difference(lost)}
        if dry_run:
            yield self._unused({**cursors, **{w: Cursor(at + 1, True, True) for w, at in fences.items()}})
        elif fences:
            parallel_map(lambda place: self._fence(*place), fences.items())
            yield self._unused(self._catalog.refresh().cursors)

    def _base(self) -> Checkpoint | None:
        """A reader may hold any state of the last grace period. All of those, and all later ones, descend from this."""
        old = (key for key, item in self._objects.items() if item.modified <= self._cutoff)
        for self._number in sorted(filter(None, map(keys.parse_checkpoint, old)), reverse=True):
            # The head is read first and the mark after it. A compaction that skips a head goes the other way round.
            checkpoint = read_checkpoint(self._store, self._keys, self._number)
            if checkpoint and not exists(self._store, self._keys.skipped(self._number)):
                return checkpoint
        self._number = 0
        return None

    def _unused(self, cursors: Cursors) -> list[StoredObject]:
        newest_writer = max(cursors, default="")

        def is_covered(writer: str, sequence: int) -> bool:
            return sequence < self._covered.get(writer, Cursor()).next_sequence

        def is_garbage(key: str) -> bool:
            if place := keys.parse_commit(key):
                cursor = cursors.get(place[0], Cursor())
                stays = place[1] == cursor.next_sequence - 1 and last_commit_stays(place[0], cursor, newest_writer)
                return is_covered(*place) and not stays
            if place := keys.parse_writers_file(key):
                cursor = cursors.get(place[0], Cursor())
                never_committed = cursor.sealed and place[1] >= cursor.next_sequence - cursor.fenced
                held = key.startswith("tokens/") and is_held(key, self._covered)
                return never_committed or (is_covered(*place) and key not in self._referred and not held)
            if place := keys.parse_marker(key):
                cursor = cursors.get(place[0], Cursor())
                if cursor.sealed:
                    return is_garbage(self._keys.commit(place[0], cursor.next_sequence - 1))
                return place[1] == cursor.next_sequence == 0  # should it commit after all, readers list its folder
            if place := keys.parse_seal(key):
                return is_covered(*place)
            if keys.parse_revision(key):
                return key != self._revision
            if owner := keys.parse_checkpoints_file(key):
                return owner <= self._number and key not in self._referred
            return (keys.parse_checkpoint(key) or keys.parse_skipped(key) or self._number) < self._number

        return [
            item
            for key, item in self._objects.items()
            if key in self._old_markers or (item.modified <= self._cutoff and is_garbage(key))
        ]

    def _idle_writers(self, state: CatalogState) -> set[str]:
        """Those that are not sealed, and have written nothing since the cutoff.

        Not one that has left part of a commit: that may be a bad copy of a whole one, which a fence would end for good.
        """
        writers = {writer for writer in self._folders if writer and writer.startswith(self._keys.uid)}
        writers.update(state.checkpoint.head.cursors if state.checkpoint else ())
        active = set()
        for key, item in self._objects.items():
            if place := keys.parse_commit(key) or keys.parse_writers_file(key):
                writers.add(place[0])
                is_unread = keys.parse_commit(key) and place[1] >= state.cursor(place[0]).next_sequence
                may_yet_count = is_unread and (item.size or item.modified > time.time() - _LONGEST_PUT)
                if item.modified > self._cutoff or may_yet_count:
                    active.add(place[0])
        return {writer for writer in writers - active if not state.cursor(writer).sealed}

    def _fence(self, writer: str, sequence: int) -> None:
        key = self._keys.commit(writer, sequence)
        data = commit.encode(writer, sequence, [{"kind": Kind.FENCE}], self._manifest.version)
        if not put_fence(self._store, self._catalog.manifest, writer, sequence) and key in self._objects:
            with suppress(MissingObjectError):
                if not self._store.get(key):
                    self._store.put(key, data)


def _files_of(checkpoint: Checkpoint) -> set[str]:
    """By its entries, and not by its ledgers, so that no mistake in those can cost a file here."""
    return {*checkpoint.files, *checkpoint.token_files(), *(rollup.key for rollup in checkpoint.head.rollups)}
