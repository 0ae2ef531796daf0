"""Reading some requests through a hot tier: the catalog as of now, with what writers have yet to commit laid over it.

The tier never decides. Each look reads the tier first and the catalog after it, so the catalog knows every commit,
delete and rewind that came before what the tier said, also those of a process that has no tier. An entry that the
catalog lacks counts only if its commit is still to come, and would show it.
"""

import operator
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import FormatError
from routelake.lake.catalog.hot_index import read_indexes
from routelake.lake.catalog.state import CatalogState
from routelake.lake.format import commit, keys
from routelake.lake.format.commit import Kind, among, with_column
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.hot_objects import HotEntry, HotKeys, Place, moment_at
from routelake.lake.format.manifest import Manifest
from routelake.lake.read.locating import await_complete
from routelake.lake.read.plan import UNCOMMITTED
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.store.hot_client import hot_client
from routelake.lake.threads import parallel_map

Result = TypeVar("Result")
_Identity = tuple[str, int, int | None]  # the request, `captured_at`, and a segment's `stop`

_POLL_SECONDS = 0.004
_LAST_REVISION = 2**62  # an annotation that is still to be flushed outranks all that have been
_TUPLES = ("missing", "labels", "annotations")


def read_when_complete(
    store: Store,
    manifest: Manifest,
    look: Callable[[], Snapshot],
    request_ids: Sequence[str],
    timeout: float,
    read: Callable[[Snapshot], Result],
    missing_ok: bool = False,
) -> Result:
    """`read` of a snapshot for these requests, through the store's hot tier if it has one."""
    deadline = time.monotonic() + timeout
    if store.hot_tier and manifest.format_version > 1:
        view = _View(store, store.hot_tier, manifest, look, request_ids)
        with suppress(FormatError, MissingObjectError):  # rows have left the tier, or gc has removed a file
            return read(
                await_complete(view.look, request_ids, timeout, missing_ok, view.pause) if timeout else view.look()
            )
    left = max(deadline - time.monotonic(), 0)
    return read(await_complete(look, request_ids, left, missing_ok) if timeout else look())


class _View:
    def __init__(
        self, store: Store, url: str, manifest: Manifest, look: Callable[[], Snapshot], request_ids: Sequence[str]
    ) -> None:
        self._store, self._run_keys, self._look = store, manifest.keys, look
        self._client, self._keys = hot_client(url), HotKeys.of(store.url, manifest.uid)
        self._request_ids = set(request_ids)
        self._indexes: dict[str, list[HotEntry]] = {}
        self._deletions: dict[str, Deletion] = {}

    def look(self) -> Snapshot:
        self._indexes = self._read_with_ancestors()
        entries, now = [entry for index in self._indexes.values() for entry in index], time.time()
        if not entries:
            return self._look()
        fresh = [entry for entry in entries if entry.due_by > now]
        calls: list[Callable[[], Any]] = [self._look]
        calls += [partial(self._deletions_since, fresh), partial(self._absent_records, fresh)] if fresh else []
        snapshot, *checks = parallel_map(operator.call, calls)
        state = snapshot.state
        stored = _identities(_own_entries(state.unsorted_entries_of(self._indexes)))
        pending = _pending(state, set(stored), fresh, *checks) if fresh else []
        return _HotSnapshot(snapshot.store, snapshot.manifest, snapshot.fetcher, _HotState(state, entries, pending))

    def pause(self, seconds: float, waiting: Sequence[str]) -> None:
        """Sleep, but only until the tier has news of the last of the requests that are awaited."""
        deadline, watched = time.monotonic() + seconds, waiting[-1:]
        known = [self._indexes.get(name) for name in watched]
        while (left := deadline - time.monotonic()) > 0:
            now = read_indexes(self._client, self._keys, watched)
            if [now.get(name) for name in watched] != known:
                return
            time.sleep(min(_POLL_SECONDS, left))

    def _read_with_ancestors(self) -> dict[str, list[HotEntry]]:
        indexes: dict[str, list[HotEntry]] = {}
        asked, wanted = set[str | None]([None]), self._request_ids
        while wanted:
            asked |= wanted
            indexes |= (found := read_indexes(self._client, self._keys, wanted))
            parents: Any = {entry.columns.get("parent") for index in found.values() for entry in index}
            wanted = parents - asked
        return indexes

    def _deletions_since(self, entries: list[HotEntry]) -> list[Deletion]:
        """A delete keeps a batch that is in a spool from ever being committed."""
        run_keys, oldest = self._run_keys, moment_at(min(entry.columns["captured_at"] for entry in entries))
        listed = self._store.list_keys(run_keys.bookkeeping(keys.DELETES), run_keys.deletions_from(oldest))
        new = [key for key in listed if run_keys.owns(key) and key not in self._deletions]
        self._deletions |= {
            key: Deletion.decode(data, key) for key, data in zip(new, parallel_map(self._store.get, new), strict=True)
        }
        return list(self._deletions.values())

    def _absent_records(self, entries: list[HotEntry]) -> set[str]:
        records = [entry.record for entry in entries if entry.record]
        return {key for key, is_there in zip(records, self._client.has(records), strict=True) if not is_there}


def _pending(
    state: CatalogState, stored: set[_Identity], fresh: list[HotEntry], deletions: list[Deletion], absent: set[str]
) -> list[HotEntry]:
    """Those that are not committed yet, and that the lake will show once they are."""
    covered_until = state.checkpoint and state.checkpoint.head.covered_until
    seen, pending = {identity[:2] for identity in stored}, []
    for entry in sorted(fresh, key=lambda entry: entry.columns["captured_at"]):
        columns, identity = entry.columns, _identity(entry)
        request_id, moment = columns["request_id"], moment_at(columns["captured_at"])
        if (
            identity not in stored
            and entry.record not in absent
            and not (covered_until and moment <= covered_until)  # it may have been committed, and dropped since
            and columns["attempt"] is not None  # or its writer settles that at the commit
            and columns["attempt"] <= state.attempt
            and all(tuple(earlier) in seen for earlier in entry.after)  # earlier turns' rows would win
            and not any(
                moment <= each.deleted_at and each.matches(request_id, columns.get("step")) for each in deletions
            )
        ):
            pending.append(entry)
            seen.add(identity[:2])
    return pending


class _HotState(CatalogState):
    """Good only for looking up the requests that it was made for."""

    def __init__(self, state: CatalogState, entries: list[HotEntry], pending: list[HotEntry]) -> None:
        vars(self).update(state.__getstate__())
        counts = Counter(map(_identity, entries))
        self._records = {_identity(entry): entry for entry in entries if entry.record and counts[_identity(entry)] == 1}
        self._pending = pa.Table.from_pylist(list(map(_as_committed, pending)), commit.SCHEMA) if pending else None

    def unsorted_entries_of(self, request_ids: Collection[str]) -> list[pa.Table]:
        tables = super().unsorted_entries_of(request_ids)
        tables = [self._with_places(pa.concat_tables(tables))] if tables else []
        if self._pending is not None:
            tables.append(self._pending.filter(among(self._pending, "request_id", request_ids)))
        return tables

    def _with_places(self, entries: pa.Table) -> pa.Table:
        """A writer's own file holds just what was appended, so the tier's record can stand in for it."""
        columns = (entries[name].to_pylist() for name in ("file", "segment_row", "start", "inherited"))
        files = []
        for identity, file, segment_row, start, inherited in zip(_identities(entries), *columns, strict=True):
            hot = self._records.get(identity)
            if hot and hot.record and file and inherited is None and keys.parse_writers_file(file):
                file = str(Place(file, segment_row, start, hot.record, hot.record_size))
            files.append(file)
        return with_column(entries, "file", pa.array(files, pa.string()))


class _HotSnapshot(Snapshot):
    def surviving_gc(self, read: Callable[[Snapshot], Result]) -> Result:
        """A successor would lack the pending entries, so `read_when_complete` begins again instead."""
        return read(self)


def _as_committed(entry: HotEntry) -> dict[str, Any]:
    """With an id that sorts after all that are committed."""
    columns = entry.columns
    row = columns | {name: list(map(tuple, columns[name])) for name in _TUPLES if name in columns}
    row |= {"writer": UNCOMMITTED, "sequence": columns["captured_at"], "index": columns.get("stop", 0)}
    if entry.record is None:
        return row | {commit.REVISION: _LAST_REVISION}
    place = Place("", 0, columns["start"], entry.record, entry.record_size)
    return row | {"file": str(place), "segment_row": 0, "file_size": 0, "footer_size": 0, "footer_crc": 0}


def _own_entries(tables: list[pa.Table]) -> pa.Table:
    entries = pa.concat_tables(tables) if tables else commit.EMPTY
    return entries.filter(among(entries, "kind", [Kind.SEGMENT.value, Kind.ANNOTATION.value]))


def _identity(entry: HotEntry) -> _Identity:
    return entry.columns["request_id"], entry.columns["captured_at"], entry.columns.get("stop")


def _identities(entries: pa.Table) -> Iterable[_Identity]:
    stops = pc.coalesce(entries["whole_stop"], entries["stop"])
    columns = entries["request_id"], entries["captured_at"].cast(pa.int64()), stops
    return zip(*(column.to_pylist() for column in columns), strict=True)
