"""Reading and extending a run's timeline."""

from collections.abc import Sequence
from datetime import UTC, datetime

from routelake.lake.catalog.listing import Listing
from routelake.lake.catalog.unfinished import is_unfinished
from routelake.lake.format.keys import RunKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.timeline import Rewind, Timeline
from routelake.lake.store import Store


def read_timeline(store: Store, run_keys: RunKeys, attempts: Sequence[int], known: Timeline) -> Timeline:
    """That of the last of these attempts whose file is whole. It makes no call if that is the `known` one."""
    for attempt in reversed(attempts):
        if attempt <= known.attempt:
            break
        data = store.get(key := run_keys.attempt(attempt))
        if not is_unfinished(store, data):
            return Timeline.decode(attempt, data, store.locate(key))
    return known


def rewind(store: Store, manifest: Manifest, step: int, launch: str | None) -> int:
    """Begin the next attempt with one conditional put. Whoever loses it to another step takes the number after."""
    timeline, has_lost = Timeline(), False
    while True:
        listing = Listing.read(store, manifest.keys).unless_deleted(manifest.name)
        before, timeline = timeline, read_timeline(store, manifest.keys, listing.attempts, timeline)
        # An attempt that began during this call holds nothing of what the caller wants to leave behind.
        may_join = launch is not None or (has_lost and timeline != before)
        if may_join and (step, launch) in [(newest.step, newest.launch) for newest in timeline.rewinds[-1:]]:
            return timeline.attempt
        attempt, now = max(listing.attempts, default=0) + 1, datetime.now(UTC)  # past any that is unfinished
        new = [Rewind(number, step, now, launch) for number in range(timeline.attempt + 1, attempt + 1)]
        key, data = manifest.keys.attempt(attempt), Timeline((*timeline.rewinds, *new)).encode()
        if store.put_if_absent(key, data) or store.get(key) == data:  # the same bytes: only a reply was lost
            return attempt
        has_lost = True
