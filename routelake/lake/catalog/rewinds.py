"""Reading and extending a run's timeline."""

from collections.abc import Iterable
from datetime import UTC, datetime

from routelake.errors import NotFoundError
from routelake.lake.catalog.unfinished import is_unfinished
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.timeline import Rewind, Timeline
from routelake.lake.store import Store


def list_run(store: Store, manifest: Manifest) -> list[str]:
    """The names at the top of the run's commits: its writers, their markers, its checkpoints and its attempts."""
    names = store.list_names(manifest.keys.area("commits"), manifest.uid)
    if manifest.keys.tombstone_name in names:
        raise NotFoundError(f"run {manifest.name!r} was deleted")
    return names


def read_timeline(store: Store, manifest: Manifest, names: Iterable[str], known: Timeline) -> Timeline:
    """The newest that `names` has a whole file for. It makes no call if that is the `known` one."""
    for attempt in sorted(filter(None, map(keys.parse_attempt, names)), reverse=True):
        if attempt <= known.attempt:
            break
        data = store.get(key := manifest.keys.attempt(attempt))
        if not is_unfinished(store, data):
            return Timeline.decode(attempt, data, store.locate(key))
    return known


def current_timeline(store: Store, manifest: Manifest, known: Timeline) -> Timeline:
    """Without a look at the commits."""
    names = store.list_names(manifest.keys.area("commits"), manifest.keys.attempts_prefix)
    return read_timeline(store, manifest, names, known)


def rewind(store: Store, manifest: Manifest, step: int, launch: str | None) -> int:
    """Begin the next attempt with one conditional put. Whoever loses it to another step takes the number after."""
    timeline, first_look = Timeline(), True
    while True:
        names = list_run(store, manifest)
        before, timeline = timeline, read_timeline(store, manifest, names, timeline)
        # An attempt that began during this call holds nothing of what the caller wants to leave behind.
        may_join = launch is not None or (not first_look and timeline != before)
        if may_join and (step, launch) in [(newest.step, newest.launch) for newest in timeline.rewinds[-1:]]:
            return timeline.attempt
        attempt = max([0, *filter(None, map(keys.parse_attempt, names))]) + 1  # past any that is unfinished
        now, first_look = datetime.now(UTC), False
        new = [Rewind(number, step, now, launch) for number in range(timeline.attempt + 1, attempt + 1)]
        key, data = manifest.keys.attempt(attempt), Timeline((*timeline.rewinds, *new)).encode()
        if store.put_if_absent(key, data) or store.get(key) == data:  # the same bytes: only a reply was lost
            return attempt
