"""What was deleted or corrected while a batch lay in a spool, and must not come back with it.

The store was out of reach when the batch was made, so nothing there says which came first: the machines' clocks do.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any

import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.liveness import Entries
from routelake.lake.format import keys
from routelake.lake.format.commit import EMPTY, Kind, of_kind
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map

logger = logging.getLogger("routelake")

Entry = Mapping[str, Any]
SpooledSegments = Callable[[Collection[str]], list[Entry]]  # those of these requests, in all batches of the spool


class Outdated:
    """For one writer, which asks about its batches in order."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._keys = manifest.keys
        self._catalog = Catalog(store, manifest)
        self._deletions: dict[str, Deletion | None] = {}
        self._deleted_at: dict[str, datetime] = {}  # by request, since its other entries may have no step to go by

    def deleted(self, entries: Sequence[Entry], spooled: SpooledSegments) -> list[bool]:
        """For each entry, whether its request has been deleted since it was appended."""
        begun = min((entry["captured_at"] for entry in entries if entry.get("captured_at")), default=None)
        if begun is None:
            return [False] * len(entries)
        dated = [(entry.get("request_id"), entry.get("captured_at") or begun) for entry in entries]
        for deletion in self._deletions_since(begun):
            steps = self._steps(entries, spooled, deletion.deleted_at) if deletion.steps else {}
            for request_id, moment in dated:
                if request_id and moment <= deletion.deleted_at and deletion.matches(request_id, steps.get(request_id)):
                    known = self._deleted_at.get(request_id, deletion.deleted_at)
                    self._deleted_at[request_id] = max(known, deletion.deleted_at)
        return [name in self._deleted_at and moment <= self._deleted_at[name] for name, moment in dated]

    def has_landed(self, writer: str, sequence: int) -> bool:
        """Whether the catalog counts a commit, and not a fence, at this place. gc may have removed its file since."""
        with suppress(FormatError, MissingObjectError):
            cursor = self._catalog.refresh().cursor(writer)
            return sequence < cursor.next_sequence - cursor.fenced
        return False

    def without_corrected(self, entries: Sequence[Entry]) -> list[Entry]:
        """Less the values that an earlier writer left, and for which a later value has been committed."""
        left = {entry["request_id"] for entry in entries if entry.get("captured_at")}
        if not left:
            return list(entries)
        stored = self._stored(left)
        # An id that a rewind has freed stands for another request in each attempt.
        reused = set(of_kind(stored.superseded, Kind.SEGMENT)["request_id"].to_pylist())

        def place(entry: Entry, name: str) -> tuple[Any, ...]:
            is_by_attempt = entry["request_id"] in reused or entry["kind"] == Kind.METRIC
            return entry["request_id"], entry.get("step"), is_by_attempt and entry.get("attempt"), name

        newest: dict[tuple[Any, ...], datetime] = {}
        for table, kind in product((stored.live, stored.superseded), (Kind.ANNOTATION, Kind.METRIC)):
            for row in _dated(of_kind(table, kind), ["kind", "step", "attempt", "annotations"]):
                made: datetime = row["captured_at"]
                for key in (place(row, name) for name, _ in row["annotations"]):
                    newest[key] = max(made, newest.get(key, made))

        def still_newest(entry: Entry) -> list[tuple[str, float]]:
            moment, values = entry["captured_at"], entry["annotations"]
            return [pair for pair in values if newest.get(place(entry, pair[0]), moment) <= moment]

        return [
            {**entry, "annotations": still_newest(entry)} if entry.get("captured_at") else entry for entry in entries
        ]

    def _steps(self, entries: Sequence[Entry], spooled: SpooledSegments, moment: datetime) -> dict[str, int | None]:
        """The step that each request with a spooled segment had then: its last segment's, there or in the catalog."""
        segments = [entry for entry in entries if entry.get("stop") is not None]
        segments += spooled({entry["request_id"] for entry in entries if entry.get("request_id")})
        stored = self._stored({entry["request_id"] for entry in segments}).live
        segments += _dated(of_kind(stored, Kind.SEGMENT), ["stop", "final", "step"])
        segments.sort(key=lambda entry: (entry["stop"], entry["final"]))
        return {entry["request_id"]: entry["step"] for entry in segments if entry["captured_at"] <= moment}

    def _stored(self, request_ids: Collection[str]) -> Entries:
        with suppress(FormatError, MissingObjectError):  # a damaged catalog must not keep the spool from draining
            return self._catalog.refresh().all_entries_of(request_ids)
        return Entries(EMPTY, EMPTY, EMPTY)

    def _deletions_since(self, moment: datetime) -> list[Deletion]:
        listed = self._store.list_keys(self._keys.bookkeeping(keys.DELETES), self._keys.deletions_from(moment))
        listed = list(filter(self._keys.owns, listed))
        unread = [key for key in listed if not self._deletions.get(key)]
        self._deletions.update(zip(unread, parallel_map(self._read, unread), strict=True))
        return [deletion for key in listed if (deletion := self._deletions[key])]

    def _read(self, key: str) -> Deletion | None:
        try:
            return Deletion.decode(self._store.get(key), self._store.locate(key))
        except (FormatError, MissingObjectError) as error:
            logger.warning("a batch from the spool cannot be checked against a delete: %s", error)
            return None


def _dated(entries: pa.Table, columns: list[str]) -> list[Entry]:
    return [row for row in entries.select(["request_id", "captured_at", *columns]).to_pylist() if row["captured_at"]]
