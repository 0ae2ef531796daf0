"""Reading some requests through a hot tier: the catalog as of now, with what writers have yet to commit laid over it.

The tier never decides. Each look reads the tier first and the catalog after it, so the catalog knows every commit,
delete and rewind that came before what the tier said, also those of a process that has no tier.
"""

import operator
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.hot_index import read_indexes
from routelake.lake.catalog.merge import Merged
from routelake.lake.format import keys
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.hot_objects import HotEntry, HotKeys, Record, moment_at
from routelake.lake.read.hot_pieces import read_records
from routelake.lake.read.hot_state import HotState
from routelake.lake.read.locating import await_complete
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError
from routelake.lake.store.hot_client import hot_client
from routelake.lake.threads import parallel_map

Result = TypeVar("Result")

_HEAD_START_SECONDS = 0.010  # for the put of a request that has only just ended. A look in vain would take longer.
_MAX_POLL_SECONDS = 0.004
_RECORD_POLL_SECONDS = 0.001
_PREFETCH_BYTES = 16 << 20  # for a larger read, one round trip more does not count


def read_when_complete(
    known: Snapshot,
    look: Callable[[], Snapshot],
    request_ids: Sequence[str],
    timeout: float,
    read: Callable[[Snapshot], Result],
    missing_ok: bool = False,
) -> Result:
    """`read` of a new snapshot, through the store's hot tier if it has one. `known` is what the last `look` gave."""
    deadline = time.monotonic() + timeout
    if known.store.hot_tier and known.manifest.format_version > 1 and request_ids:
        view = _View(known, known.store.hot_tier, look, request_ids)
        with suppress(FormatError, MissingObjectError):  # rows have left the tier, or gc has removed a file
            if not timeout:
                return read(view.look())
            view.pause(min(_HEAD_START_SECONDS, timeout), request_ids)
            return read(await_complete(view.look, request_ids, timeout, missing_ok, view.pause))
    left = max(deadline - time.monotonic(), 0)
    return read(await_complete(look, request_ids, left, missing_ok) if timeout else look())


class _View:
    def __init__(self, known: Snapshot, url: str, look: Callable[[], Snapshot], request_ids: Sequence[str]) -> None:
        self._known, self._look = known, look
        self._client, self._keys = hot_client(url), HotKeys.of(known.store.url, known.manifest.uid)
        self._request_ids = set(request_ids)
        self._indexes: dict[str, list[HotEntry]] = {}
        self._records: dict[str, Record | None] = {}
        self._late: set[str] = set()  # the records that the last look missed. An index comes before them.
        self._deletions: dict[str, Deletion] = {}

    def look(self) -> Snapshot:
        self._indexes = self._read_with_ancestors()
        entries, now = [entry for index in self._indexes.values() for entry in index], time.time()
        if not entries:
            self._known = self._look()
            return self._known
        fresh, deletions = [entry for entry in entries if entry.due_by > now], self._deletions
        has_looked = threading.Event()

        def look() -> Snapshot:
            try:
                return self._look()
            finally:
                has_looked.set()

        calls: list[Callable[[], Any]] = [look, partial(self._deletions_since, fresh)]
        calls.append(partial(self._meanwhile, entries, fresh, has_looked))
        self._known, self._deletions, (usable, guess) = parallel_map(operator.call, calls)
        if guess and guess.state.holds_for(self._known.state) and self._deletions == deletions:
            return guess  # type: ignore[no-any-return]
        return self._snapshot(entries, usable)

    def pause(self, seconds: float, waiting: Sequence[str]) -> None:
        """Sleep, but only until the tier has news of the last of the requests that are awaited."""
        begun, watched = time.monotonic(), waiting[-1]
        late = [entry.record for entry in self._indexes.get(watched, ()) if entry.record in self._late]
        while (waited := time.monotonic() - begun) < seconds:
            if any(self._client.has(late)):
                return
            if read_indexes(self._client, self._keys, [watched]).get(watched) != self._indexes.get(watched):
                return
            time.sleep(min(waited / 8, _MAX_POLL_SECONDS, seconds - waited))

    def _meanwhile(
        self, entries: list[HotEntry], fresh: list[HotEntry], has_looked: threading.Event
    ) -> tuple[list[HotEntry], Snapshot | None]:
        """What can be done while the store is asked: which entries are usable, and the snapshot if nothing is new."""
        self._late = self._absent([entry.record for entry in fresh if entry.record])
        while self._late and not has_looked.wait(_RECORD_POLL_SECONDS):
            self._late = self._absent(list(self._late))
        usable = [entry for entry in fresh if entry.record not in self._late]
        if sum(entry.record_size for entry in entries) > _PREFETCH_BYTES:
            return usable, None
        sizes = {entry.record: entry.record_size for entry in entries if entry.record}
        unread = sizes.keys() - self._records - self._late
        self._records |= read_records(self._client.url, {key: sizes[key] for key in unread})
        usable = [entry for entry in usable if not entry.record or self._records[entry.record]]
        with suppress(FormatError, MissingObjectError):  # gc may have removed the files of so old a state
            guess = self._snapshot(entries, usable)
            guess.lookup(self._request_ids)
            return usable, guess
        return usable, None

    def _absent(self, records: list[str]) -> set[str]:
        unread = [key for key in records if key not in self._records]
        return {key for key, is_there in zip(unread, self._client.has(unread), strict=True) if not is_there}

    def _snapshot(self, entries: list[HotEntry], usable: list[HotEntry]) -> Snapshot:
        known, fetcher = self._known, Fetcher(self._known.store)
        fetcher.footer, fetcher.hot_records = known.fetcher.footer, self._records
        state = HotState(known.state, entries, usable, self._deletions.values())
        return _HotSnapshot(known.store, known.manifest, fetcher, state)

    def _read_with_ancestors(self) -> dict[str, list[HotEntry]]:
        indexes: dict[str, list[HotEntry]] = {}
        asked, wanted = set[str | None]([None]), self._request_ids
        while wanted:
            asked |= wanted
            indexes |= (found := read_indexes(self._client, self._keys, wanted))
            parents: Any = {entry.columns.get("parent") for index in found.values() for entry in index}
            wanted = parents - asked
        return indexes

    def _deletions_since(self, entries: list[HotEntry]) -> dict[str, Deletion]:
        """With those that are known. A delete keeps a batch that is in a spool from ever being committed."""
        if not entries:
            return self._deletions
        store, run_keys = self._known.store, self._known.manifest.keys
        oldest = moment_at(min(entry.columns["captured_at"] for entry in entries))
        listed = store.list_keys(run_keys.bookkeeping(keys.DELETES), run_keys.deletions_from(oldest))
        new = [key for key in listed if run_keys.owns(key) and key not in self._deletions]
        return self._deletions | dict(zip(new, map(Deletion.decode, parallel_map(store.get, new), new), strict=True))


class _HotSnapshot(Snapshot):
    _found: tuple[set[str], tuple[Merged, pa.Table]] | None = None  # by the last lookup

    def lookup(self, request_ids: Collection[str]) -> tuple[Merged, pa.Table]:
        if self._found is None or self._found[0] != set(request_ids):
            self._found = set(request_ids), super().lookup(request_ids)
        return self._found[1]

    def surviving_gc(self, read: Callable[[Snapshot], Result]) -> Result:
        """A successor would lack the pending entries, so `read_when_complete` begins again instead."""
        return read(self)
