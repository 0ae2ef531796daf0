"""Reading requests' indexes from a hot tier."""

from collections.abc import Collection

from routelake.lake.format.hot_objects import HotEntry, HotKeys, decode_index
from routelake.lake.store.hot_client import HotClient


def read_indexes(client: HotClient, keys: HotKeys, request_ids: Collection[str]) -> dict[str, list[HotEntry]]:
    """Of those that have one. A damaged one counts as none: it may have been read while it was being replaced."""
    wanted = list(map(keys.index, request_ids))
    found = zip(request_ids, wanted, client.get(wanted), strict=True)
    return {name: entries for name, key, data in found if data and (entries := decode_index(key, data))}
