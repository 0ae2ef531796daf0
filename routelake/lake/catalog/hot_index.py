"""Reading requests' indexes, and copies of commits, from a hot tier."""

from collections.abc import Collection, Sequence

from routelake.lake.format.hot_objects import HotEntry, HotKeys, decode_copy, decode_index
from routelake.lake.store.hot_client import HotClient

_COMMIT_BYTES = 256 << 10  # a guess, which decides how many are asked for at once


def read_indexes(client: HotClient, keys: HotKeys, request_ids: Collection[str]) -> dict[str, list[HotEntry]]:
    """Of those that have one. A damaged one counts as none: it may have been read while it was being replaced."""
    wanted = list(map(keys.index, request_ids))
    found = zip(request_ids, wanted, client.get(wanted), strict=True)
    return {name: entries for name, key, data in found if data and (entries := decode_index(key, data))}


def read_commits(client: HotClient, keys: HotKeys, places: Sequence[tuple[str, int]]) -> dict[tuple[str, int], bytes]:
    """Of those that have a whole copy. A writer leaves one only after its commit has landed, and neither changes."""
    wanted = [keys.commit(*place) for place in places]
    found = zip(places, wanted, client.get(wanted, [_COMMIT_BYTES] * len(wanted)), strict=True)
    return {place: copy for place, key, data in found if data and (copy := decode_copy(key, data))}
