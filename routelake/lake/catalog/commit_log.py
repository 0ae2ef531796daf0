"""The reading half of the commit protocol: which commits exist."""

import logging
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import FormatError, StorageError
from routelake.lake.catalog.checkpoint_reader import read_checkpoint
from routelake.lake.catalog.hot_index import read_commits
from routelake.lake.catalog.listing import Listing
from routelake.lake.catalog.manifests import current_manifest
from routelake.lake.catalog.rewinds import read_timeline
from routelake.lake.catalog.state import CatalogState
from routelake.lake.catalog.unfinished import exists, is_unfinished, unfinished_heads
from routelake.lake.format import commit, keys, parquet
from routelake.lake.format.commit import Commit, Kind
from routelake.lake.format.hot_objects import HotKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.timeline import Timeline
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.store.hot_client import hot_client
from routelake.lake.threads import MAX_THREADS, PerProcess, in_lots, map_on_cores, new_lock, parallel_map

logger = logging.getLogger("routelake")

_COMMITS_AT_ONCE = 32  # under a limit
_DECODERS = 4  # threads. Entries pin memory in the heap of each.


class Catalog:
    """Follows a run's commits. A look costs one listing, and a get for each new commit.

    It lists once more if a commit that a marker announces is not there. The same holds for open writers without a
    marker, as in format version 1, and then it lists each of their folders too.
    """

    def __init__(self, store: Store, manifest: Manifest, limit: float = math.inf) -> None:
        """It holds about `limit` entries of commits at most, those with the lowest sequence numbers."""
        self.manifest = manifest  # it follows an upgrade, so take it after `refresh`
        self.takes_hot_copies = False  # never for verify and gc, which must notice what the store has lost
        self._store = store
        self._keys = manifest.keys
        self._limit = limit
        self._state = CatalogState()
        self._lock = PerProcess(new_lock)
        self._warned = False
        self._earlier_listing: Listing | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self._store, self.manifest, self._limit)

    def expect(self, names: list[str]) -> None:
        """With a listing from a moment ago, the first look can read the checkpoint while it waits for its own."""
        self._earlier_listing = Listing.of(names, self._keys)

    @property
    def known(self) -> CatalogState:
        """As of the last look."""
        return self._state

    def refresh(self) -> CatalogState:
        """A state that holds every commit and rewind made before this call."""
        with self._lock():
            was_finished = self._state.finished
            self._catch_up()
            if self._state.finished and not was_finished and self._state.commits:
                self._catch_up()  # a writer may have been listed just before the last commits that preceded `finish`
            return self._state

    def timeline(self) -> Timeline:
        """As of now, without a look at the commits."""
        listing = self._list()
        self._follow_upgrade(listing)
        return read_timeline(self._store, self._keys, listing.attempts, self._state.timeline)

    def _catch_up(self) -> None:
        # gc removes only what a checkpoint covers. So if the newest checkpoint is still the same after we have read
        # the commits, none was removed under us, and a file that was missing is lost.
        is_first = not self._state.cursors
        listing = (
            parallel_map(operator.call, [self._list, self._read_ahead])[0] if self._earlier_listing else self._list()
        )
        while True:
            state, failure = self._state, None
            skipped: list[int] = []
            try:
                state, is_certain = self._with_new_commits(self._starting_point(listing, skipped), listing)
                if is_certain and not skipped and self._highest_attempt(state) <= state.attempt:
                    break
            except MissingObjectError as error:
                failure = error
            before, listing = listing.heads, self._list()
            if listing.heads[-1:] == before[-1:] and unfinished_heads(self._store, self._keys, skipped) == skipped:
                if failure:
                    raise failure
                state = state.under(read_timeline(self._store, self._keys, listing.attempts, state.timeline))
                if (attempt := self._highest_attempt(state)) > state.attempt:
                    raise FormatError(f"{self._store.locate(self._keys.attempt(attempt))} is missing or cut short")
                break
        if is_first:
            self._check_nothing_is_lost(state, listing.heads, listing.writers)
        self._follow_upgrade(listing)  # last, so that a manifest of version 1 comes only with commits of version 1
        self._state = state

    def _read_ahead(self) -> Any:
        earlier, self._earlier_listing = self._earlier_listing, None
        assert earlier
        with suppress(FormatError, StorageError):  # the look itself meets it again, if it still matters
            self._state = self._starting_point(earlier, [])

    def _starting_point(self, listing: Listing, skipped: list[int]) -> CatalogState:
        """The newest checkpoint and timeline, read side by side."""
        known = self._state.timeline
        from_checkpoint = partial(self._from_newest_checkpoint, listing.heads, skipped)
        if max(listing.attempts, default=0) <= known.attempt:
            return from_checkpoint().under(known)
        reads: list[Callable[[], Any]] = [from_checkpoint]
        reads.append(partial(read_timeline, self._store, self._keys, listing.attempts, known))
        return CatalogState.under(*parallel_map(operator.call, reads))

    def _highest_attempt(self, state: CatalogState) -> int:
        """Among what is new in this state. An attempt's file is put before anything is stored under it."""
        seen = len(self._state.commits) if state.checkpoint is self._state.checkpoint else 0
        attempts = [pc.max(item.entries["attempt"]).as_py() or 0 for item in state.commits[seen:]]
        return max([*attempts, state.checkpoint.head.attempt if state.checkpoint else 0])

    def _follow_upgrade(self, listing: Listing) -> None:
        if listing.upgraded and self.manifest.format_version == 1:
            self.manifest = current_manifest(self._store, self.manifest)

    def _from_newest_checkpoint(self, heads: list[int], skipped: list[int]) -> CatalogState:
        """The state to go on from. The numbers of newer checkpoints whose head is unfinished are added to `skipped`."""
        for number in range(max(heads, default=0), self._state.checkpoint_number, -1):
            if checkpoint := read_checkpoint(self._store, self._keys, number, self._state.checkpoint):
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
                    now = self._list().heads
                    if now == heads and unfinished_heads(self._store, self._keys, heads) == heads:
                        cause = "damaged: it is cut short" if heads else "missing"
                        raise FormatError(f"{self._locate_head(number)} is {cause}")
        if gaps:
            logger.warning("run %r has lost the commits of a writer: see `routelake verify`", self.manifest.name)

    def _has_unknown_writers(self, entries_file: str, state: CatalogState) -> bool:
        """Whether a checkpoint's entries name writers that have left no folder, nor committed since `state`."""
        key = self._keys.area("checkpoints") + entries_file
        with suppress(FormatError, MissingObjectError):  # its compaction died, or lost
            named = parquet.decode(self._store.get(key), commit.SCHEMA, key)["writer"].drop_null().unique().to_pylist()
            return bool(set(named).difference(state.cursors, self._list().writers))
        return False

    def _locate_head(self, number: int) -> str:
        return self._store.locate(self._keys.checkpoint(number))

    def _list(self) -> Listing:
        return Listing.read(self._store, self._keys).unless_deleted(self.manifest.name)

    def _with_new_commits(self, state: CatalogState, listing: Listing) -> tuple[CatalogState, bool]:
        """Also whether gc cannot have hidden any: all that the markers announce were there, and none was listed."""
        unsealed = [writer for writer in listing.writers if not state.cursor(writer).sealed]
        unmarked = [writer for writer in unsealed if writer not in listing.markers]
        last = self._last_listed(state, unmarked) | listing.markers
        # Commits are put in order, so a listing that skips one raced with it, or the file is lost: read it too.
        wanted = [
            (writer, sequence)
            for writer in unsealed
            for sequence in range(state.cursor(writer).next_sequence, last.get(writer, -1) + 1)
        ]
        commits: list[Commit] = []
        done, room = 0, self._limit
        if room < math.inf:
            wanted.sort(key=lambda place: place[::-1])
            room -= sum(len(item.entries) for item in state.commits)
        while done < len(wanted) and room > 0:
            for item in self._read_commits(wanted[done : None if room == math.inf else done + _COMMITS_AT_ONCE], last):
                done += 1
                if item:
                    commits.append(item)
                    # A child must be seen before its deleted parent goes.
                    room = math.inf if Kind.INHERIT in item.kinds else room - len(item.entries)
                if room <= 0:
                    break
        return state.after(commits, partial=done < len(wanted)), not unmarked and len(commits) == done

    def _last_listed(self, state: CatalogState, writers: list[str]) -> dict[str, int]:
        folder = self._keys.area("commits")

        def list_writer(writer: str) -> list[str]:
            seen = state.cursor(writer).next_sequence
            return self._store.list_keys(f"{folder}{writer}/", self._keys.commit(writer, seen - 1) if seen else "")

        if not state.cursors and len(writers) > MAX_THREADS:
            found = self._store.list_keys(folder)
        else:
            found = [key for listing in parallel_map(list_writer, writers) for key in listing]
        return dict(filter(None, map(keys.parse_commit, found)))

    def _read_commits(self, commit_ids: list[tuple[str, int]], last: Mapping[str, int]) -> Iterable[Commit | None]:
        """Each commit, or None if it does not count yet. A few, as under a limit, are decoded when asked for."""
        copies = self._hot_copies(commit_ids)

        def fetch(place: tuple[str, int]) -> bytes | None:
            try:
                return copies.get(place) or self._store.get(self._keys.commit(*place))
            except MissingObjectError:
                if place[1] < last[place[0]]:
                    raise
                return None  # its marker comes first

        def decode(fetched: tuple[tuple[str, int], bytes | None]) -> tuple[str, int, pa.Table, str] | None:
            place, data = fetched
            key = self._keys.commit(*place)
            if data is None:
                return None
            if place[1] == last[place[0]] and is_unfinished(self._store, data):
                if not exists(self._store, self._keys.seal(*place)):
                    self._warn_once(key)
                    return None
                data = self._store.get(key)  # its put has returned, so if it is not whole now, it is damaged
            location = self._store.locate(key)
            return *place, parquet.decode(data, commit.SCHEMA, location), location

        fetched = parallel_map(lambda lot: list(map(fetch, lot)), in_lots(commit_ids, MAX_THREADS))
        files = list(zip(commit_ids, chain.from_iterable(fetched), strict=True))
        decoded: Iterable[tuple[str, int, pa.Table, str] | None] = map(decode, files)
        if len(files) > _COMMITS_AT_ONCE:
            lots = map_on_cores(lambda lot: list(map(decode, lot)), in_lots(files, _DECODERS), _DECODERS)
            decoded = chain.from_iterable(lots)
        return (commit.of_entries(*each) if each else None for each in decoded)  # here, since it needs the GIL

    def _hot_copies(self, commit_ids: list[tuple[str, int]]) -> dict[tuple[str, int], bytes]:
        if not (self.takes_hot_copies and self._store.hot_tier and self.manifest.format_version > 1):
            return {}
        return read_commits(hot_client(self._store.hot_tier), HotKeys.of(self._store.url, self._keys.uid), commit_ids)

    def _warn_once(self, unfinished: str) -> None:
        if not self._warned:
            logger.warning(
                "%s is left out: its writer is still putting it, or died, or it was copied only in part",
                self._store.locate(unfinished),
            )
        self._warned = True
