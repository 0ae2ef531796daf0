"""The reading half of the commit protocol: which commits exist."""

import logging
from contextlib import suppress
from typing import Any

from routelake.errors import FormatError
from routelake.lake.catalog.checkpoint_reader import read_checkpoint
from routelake.lake.catalog.rewinds import list_run, read_timeline
from routelake.lake.catalog.state import CatalogState
from routelake.lake.catalog.unfinished import exists, is_unfinished, unfinished_heads
from routelake.lake.format import commit, keys, parquet
from routelake.lake.format.commit import Commit
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import MAX_THREADS, PerProcess, new_lock, parallel_map

logger = logging.getLogger("routelake")


class Catalog:
    """Follows a run's commits. A look costs one listing; with unsealed writers, one more and one for each of them."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._state = CatalogState()
        self._lock = PerProcess(new_lock)
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self._store, self._manifest)

    def refresh(self) -> CatalogState:
        """A state that holds every commit made before this call."""
        with self._lock():
            was_finished = self._state.finished
            self._catch_up()
            if self._state.finished and not was_finished:
                self._catch_up()  # a writer may have been listed just before the last commits that preceded `finish`
            return self._state

    def _catch_up(self) -> None:
        # gc removes only what a checkpoint covers. So if the newest checkpoint is still the same after we have read
        # the commits, none was removed under us, and a file that was missing is lost.
        heads, writers = self._list_run()
        while True:
            state, failure = self._state, None
            skipped: list[int] = []
            try:
                state = self._from_newest_checkpoint(heads, skipped)
                unsealed = [writer for writer in writers if not state.cursor(writer).sealed]
                if not unsealed and not skipped:
                    break
                state = state.after(self._read_commits(self._new_commits(state, unsealed)))
            except MissingObjectError as error:
                failure = error
            before, (heads, writers) = heads, self._list_run()
            if heads[-1:] == before[-1:] and unfinished_heads(self._store, self._keys, skipped) == skipped:
                if failure:
                    raise failure
                break
        if not self._state.cursors:
            self._check_nothing_is_lost(state, heads, writers)
        self._state = state.under(read_timeline(self._store, self._manifest, self._names, self._state.timeline))

    def _from_newest_checkpoint(self, heads: list[int], skipped: list[int]) -> CatalogState:
        """The state to go on from. The numbers of newer checkpoints whose head is unfinished are added to `skipped`."""
        for number in range(max(heads, default=0), self._state.checkpoint_number, -1):
            if checkpoint := read_checkpoint(self._store, self._keys, number):
                return CatalogState(checkpoint)
            if number > 1 and number - 1 not in heads:  # gc has relied on it, so it was whole once
                raise FormatError(f"{self._locate_head(number)} is damaged: it is cut short")
            skipped.append(number)
        return self._state

    def _check_nothing_is_lost(self, state: CatalogState, heads: list[int], writers: list[str]) -> None:
        """gc removes whole writers' commits under a checkpoint. Without its head their files would look uncommitted."""
        gaps = keys.missing_generations([*writers, *state.cursors])
        if state.checkpoint is None and (gaps or heads):
            for name in self._store.list_names(self._keys.area("checkpoints"), self._keys.uid):
                if (number := keys.parse_checkpoints_file(name)) and self._has_unknown_writers(name, state):
                    now, _ = self._list_run()
                    if now == heads and unfinished_heads(self._store, self._keys, heads) == heads:
                        cause = "damaged: it is cut short" if heads else "missing"
                        raise FormatError(f"{self._locate_head(number)} is {cause}")
        if gaps:
            logger.warning("run %r has lost the commits of a writer: see `routelake verify`", self._manifest.name)

    def _has_unknown_writers(self, entries_file: str, state: CatalogState) -> bool:
        """Whether a checkpoint's entries name writers that have left no folder, nor committed since `state`."""
        key = self._keys.area("checkpoints") + entries_file
        with suppress(FormatError, MissingObjectError):  # its compaction died, or lost
            named = parquet.decode(self._store.get(key), commit.SCHEMA, key)["writer"].unique().to_pylist()
            return bool(set(named).difference(state.cursors, self._list_run()[1]))
        return False

    def _locate_head(self, number: int) -> str:
        return self._store.locate(self._keys.checkpoint(number))

    def _list_run(self) -> tuple[list[int], list[str]]:
        """The numbers of the checkpoints in order, and the writers."""
        self._names = names = list_run(self._store, self._manifest)
        return sorted(filter(None, map(keys.parse_checkpoint, names))), list(filter(keys.is_writer, names))

    def _new_commits(self, state: CatalogState, writers: list[str]) -> list[tuple[str, int]]:
        folder = self._keys.area("commits")

        def list_writer(writer: str) -> list[str]:
            seen = state.cursor(writer).next_sequence
            return self._store.list_keys(f"{folder}{writer}/", self._keys.commit(writer, seen - 1) if seen else "")

        if not state.cursors and len(writers) > MAX_THREADS:
            found = self._store.list_keys(folder)
        else:
            found = [key for listing in parallel_map(list_writer, writers) for key in listing]
        last = dict(filter(None, map(keys.parse_commit, found)))
        # Commits are put in order, so a listing that skips one raced with it, or the file is lost: read it too.
        return [
            (writer, sequence)
            for writer in writers
            for sequence in range(state.cursor(writer).next_sequence, last.get(writer, -1) + 1)
        ]

    def _read_commits(self, commit_ids: list[tuple[str, int]]) -> list[Commit]:
        """Decoded on this thread. That is no slower, and many threads' entries would pin memory in each one's heap."""
        wanted = [self._keys.commit(*commit_id) for commit_id in commit_ids]
        last, commits = dict(commit_ids), []
        for place, key, data in zip(commit_ids, wanted, parallel_map(self._store.get, wanted), strict=True):
            if place[1] == last[place[0]] and is_unfinished(self._store, data):
                if not exists(self._store, self._keys.seal(*place)):
                    self._warn_once(key)
                    continue
                data = self._store.get(key)  # its put has returned, so if it is not whole now, it is damaged
            commits.append(commit.decode(*place, data, self._store.locate(key)))
        return commits

    def _warn_once(self, unfinished: str) -> None:
        if not self._warned:
            logger.warning(
                "%s is left out: its writer is still putting it, or died, or it was copied only in part",
                self._store.locate(unfinished),
            )
        self._warned = True
