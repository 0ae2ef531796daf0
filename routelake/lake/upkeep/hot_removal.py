"""Freeing a hot tier's memory of what has left the lake. Readers do not rely on it, so a dead tier is no error."""

from collections.abc import Collection
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import InputError, StorageError
from routelake.lake.catalog.hot_index import read_indexes
from routelake.lake.format.hot_objects import HotKeys, microseconds
from routelake.lake.store import Store
from routelake.lake.store.hot_client import hot_client


def remove_requests(store: Store, uid: str, request_ids: Collection[str], until: datetime | None = None) -> None:
    """With `until`, a request that has a later entry stays: its id has been used again."""
    if store.hot_tier and request_ids:
        client, keys, doomed = hot_client(store.hot_tier), HotKeys.of(store.url, uid), []
        for request_id, entries in read_indexes(client, keys, request_ids).items():
            if until is None or all(entry.columns["captured_at"] <= microseconds(until) for entry in entries):
                doomed += [keys.index(request_id), *(entry.record for entry in entries if entry.record)]
        client.remove(doomed)


def remove_entries(store: Store, uid: str, entries: pa.Table) -> None:
    if store.hot_tier:
        request_ids = entries["request_id"].drop_null().unique().to_pylist()
        remove_requests(store, uid, request_ids, pc.max(entries["captured_at"]).as_py())


def remove_prefix(store: Store, uid: str, prefix: str = "") -> None:
    if store.hot_tier:
        hot_client(store.hot_tier).remove_matching(HotKeys.of(store.url, uid).with_prefix(prefix))


def remove_earlier_attempts(store: Store, uid: str, attempt: int) -> None:
    """Also the steps that a rewind leaves. A restarted job does not read those soon, and the lake has them."""
    if store.hot_tier:
        hot_client(store.hot_tier).remove_matching(HotKeys.of(store.url, uid).records_before(attempt))


def clear(store: Store, uid: str = "") -> None:
    """A run's objects, or without a uid the whole lake's."""
    if not store.hot_tier:
        raise InputError(f"{store.url} was opened without a hot tier: give hot_tier, or set ROUTELAKE_HOT_TIER")
    client = hot_client(store.hot_tier)
    if not client.connect() or client.remove_matching(HotKeys.of(store.url, uid).everything()) is None:
        raise StorageError(f"cannot clear the hot tier {client.url}: {client.trouble or 'its master does not answer'}")
