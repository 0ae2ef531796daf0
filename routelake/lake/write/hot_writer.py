"""Putting what a writer has queued in the hot tier, on a thread, so that `append` never waits for the tier."""

import logging
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

from routelake.lake.catalog.hot_index import read_indexes
from routelake.lake.format.commit import Kind
from routelake.lake.format.hot_objects import HotEntry, HotKeys, encode_copy, encode_index, encode_record, microseconds
from routelake.lake.format.segment import Segment
from routelake.lake.shape import ModelShape
from routelake.lake.store.hot_client import MAX_OBJECT_BYTES, hot_client
from routelake.lake.write.limits import Limits
from routelake.lake.write.queue_states import QueuedBatch, Stage

logger = logging.getLogger("routelake")

GRACE_SECONDS = 60.0  # after its batch was due, for which readers take an entry that is not committed

_ROUND_BYTES = 8 << 20  # whose indexes are put together
_ENTRY_BYTES = 32 << 10  # what an entry counts for at least, which bounds the number in a round and in the backlog
_MAX_INDEX_ENTRIES = 256
_MAX_WAITING_COMMITS = 4

_Item = tuple[HotEntry, Segment | None, int]  # with the bytes that it counts for


class HotWriter:
    def __init__(self, url: str, keys: HotKeys, shape: ModelShape, limits: Limits) -> None:
        self.puts = self.misses = 0  # of segments
        self._client, self._keys, self._shape, self._limits = hot_client(url, for_writing=True), keys, shape, limits
        self._changed = threading.Condition()  # guards the counts, and all below
        self._backlog: deque[_Item] = deque()
        self._backlog_bytes = 0
        self._commits: deque[tuple[str, bytes]] = deque(maxlen=_MAX_WAITING_COMMITS)
        self._uncommitted: OrderedDict[str, tuple[int, QueuedBatch]] = OrderedDict()  # each request's last entry
        self._closed = False
        threading.Thread(target=self._put_all, name="routelake-hot", daemon=True).start()

    def add(self, entry: Segment | Mapping[str, Any], batch: QueuedBatch) -> None:
        """A segment or an annotation that has just gone into that batch."""
        segment = entry if isinstance(entry, Segment) else None
        columns = {"kind": Kind.SEGMENT, **vars(entry.info)} if isinstance(entry, Segment) else dict(entry)
        request_id, moment = columns["request_id"], columns["captured_at"]
        columns["captured_at"] = microseconds(moment)
        due_by = moment.timestamp() + self._limits.batch_age + GRACE_SECONDS
        size = max(segment.nbytes if segment else 0, _ENTRY_BYTES)
        with self._changed:
            while self._uncommitted and next(iter(self._uncommitted.values()))[1].stage is Stage.COMMITTED:
                self._uncommitted.popitem(last=False)
            needed: list[str] = [request_id, columns.get("parent") or ""]
            after = [(name, self._uncommitted[name][0]) for name in needed if name in self._uncommitted]
            self._uncommitted[request_id] = columns["captured_at"], batch
            self._uncommitted.move_to_end(request_id)
            if size > MAX_OBJECT_BYTES or (self._backlog and self._backlog_bytes + size > self._limits.max_bytes // 4):
                self._count(0, int(segment is not None))
                return
            self._backlog.append((HotEntry(columns, after, due_by), segment, size))
            self._backlog_bytes += size
            self._changed.notify()

    def add_commit(self, writer: str, sequence: int, data: bytes) -> None:
        """One that has landed. With its copy, a reader that finds it new needs no second round trip to the store."""
        with self._changed:
            if len(data) <= _ROUND_BYTES and not self._closed:
                self._commits.append((self._keys.commit(writer, sequence), data))
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _put_all(self) -> None:
        self._client.connect()
        while True:
            items, commits = self._next_round()
            if not items and not commits:
                return
            if commits:
                self._client.put({key: encode_copy(key, data) for key, data in commits})
            stored = self._put(items) if items else 0
            with self._changed:
                self._count(stored, sum(segment is not None for _, segment, _ in items) - stored)
            del items, commits  # or an idle writer would hold them

    def _next_round(self) -> tuple[list[_Item], list[tuple[str, bytes]]]:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._commits or self._closed)
            items: list[_Item] = []
            size = 0
            while self._backlog and (not items or size + self._backlog[0][2] <= _ROUND_BYTES):
                items.append(self._backlog.popleft())
                size += items[-1][2]
            self._backlog_bytes -= size
            return items, [self._commits.popleft() for _ in range(len(self._commits))]

    def _put(self, items: list[_Item]) -> int:
        """How many of the segments readers can now find.

        The indexes go first, so that a reader asks the store while the records are on their way.
        """
        records: dict[str, list[Any]] = {}
        entries: dict[str, list[HotEntry]] = defaultdict(list)
        for entry, segment, _ in items:
            request_id = entry.columns["request_id"]
            if segment:
                key = self._keys.new_record(request_id, segment.info.attempt or 0)
                records[key] = encode_record(key, segment, self._shape)
                entry = entry._replace(record=key, record_size=sum(memoryview(part).nbytes for part in records[key]))
            entries[request_id].append(entry)
        # Two writers of one request may overwrite each other's entries here. Readers then wait for that commit.
        earlier, indexes = read_indexes(self._client, self._keys, entries), {}
        for request_id, new in entries.items():
            key = self._keys.index(request_id)
            indexes[key] = encode_index(key, [*earlier.get(request_id, ()), *new][-_MAX_INDEX_ENTRIES:])
        return sum(self._client.put(records)) if self._client.replace(indexes) and records else 0

    def _count(self, puts: int, misses: int) -> None:
        if misses and not self.misses:
            logger.warning(
                "the hot tier %s is full, slow or gone, so readers wait for some commits; see writer.stats",
                self._client.url,
            )
        self.puts, self.misses = self.puts + puts, self.misses + misses
