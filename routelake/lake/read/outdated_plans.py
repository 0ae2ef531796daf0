"""Finding a plan's rows again after compaction has moved them, and gc has removed the files that it names."""

import time
from bisect import bisect_right
from collections.abc import Sequence

from routelake.errors import NotFoundError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.catalog.state import CatalogState
from routelake.lake.format import keys
from routelake.lake.format.commit import ID_COLUMNS, Kind, of_kind
from routelake.lake.format.hot_objects import Place, microseconds
from routelake.lake.read.locating import plans_of
from routelake.lake.read.plan import UNCOMMITTED, Plan
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.request_map import RequestMap, Span
from routelake.lake.read.snapshot import Snapshot

COMMIT_SECONDS = 30.0  # how long to wait for rows that left the hot tier before their commit
_POLL_SECONDS = 0.2


def relocated(fetcher: Fetcher, plans: Sequence[Plan]) -> dict[Plan, RequestMap]:
    """Those of one run's requests that are still there, as they were located, in the files of now."""
    store, origin = fetcher.store, plans[0]._origin
    manifest = read_manifest(store, keys.run_folder(origin.run))
    if manifest is None:
        raise NotFoundError(f"there is no run {origin.run!r} in {store.url}: it was deleted, or this is another lake")
    if manifest.uid != origin.uid:
        return {}
    catalog, awaited = Catalog(store, manifest), list(filter(is_uncommitted, plans))
    deadline, moved = time.monotonic() + COMMIT_SECONDS, {}
    while True:
        snapshot = Snapshot(store, manifest, fetcher, state := catalog.refresh())
        awaited = [plan for plan in awaited if not _has_arrived(plan, snapshot.as_of(plan.attempt))]
        if not awaited or time.monotonic() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    for attempt in {plan.attempt for plan in plans}:
        own = [plan for plan in plans if plan.attempt == attempt and plan not in awaited]
        now = plans_of(snapshot.as_of(attempt), (plan.request_id for plan in own))
        for plan in own:
            if (new := now.get(plan.request_id)) and _is_the_same(_with_committed_ids(plan._map, state), new._map):
                moved[plan] = _moved(plan._map, new._map)
    return moved


def is_uncommitted(plan: Plan) -> bool:
    """Whether some of its rows, or of its parent's, were only in the hot tier when it was made."""
    return any((place := Place.parse(stretch.file.file)) and not place.file for stretch in plan._map.stretches)


def _has_arrived(plan: Plan, snapshot: Snapshot) -> bool:
    """Whether the commits have come that an uncommitted plan anticipates."""
    request = _with_committed_ids(plan._map, snapshot.state)
    if any(stretch.segment_id[0] == UNCOMMITTED for stretch in request.stretches):
        return False
    new = snapshot.maps([plan.request_id]).get(plan.request_id)
    return new is None or new.complete >= plan.complete


def _with_committed_ids(request: RequestMap, state: CatalogState) -> RequestMap:
    """Each segment from the hot tier takes the id that its commit has given it, if there is one."""
    if all(stretch.segment_id[0] != UNCOMMITTED for stretch in request.stretches):
        return request
    ids = {
        (UNCOMMITTED, microseconds(entry["captured_at"]), entry["stop"]): tuple(entry[name] for name in ID_COLUMNS)
        for entries in state.unsorted_entries_of([request.request_id])
        for entry in of_kind(entries, Kind.SEGMENT).select(["captured_at", "stop", *ID_COLUMNS]).to_pylist()
    }
    stretches = [each._replace(segment_id=ids.get(each.segment_id, each.segment_id)) for each in request.stretches]
    return request._replace(stretches=stretches)


def _is_the_same(old: RequestMap, new: RequestMap) -> bool:
    """An id is free again after a delete or a rewind, but a segment's id is never used twice."""
    shared = {stretch.segment_id for stretch in old.stretches} & {stretch.segment_id for stretch in new.stretches}
    return bool(shared) and new.num_tokens >= old.num_tokens


def _moved(old: RequestMap, new: RequestMap) -> RequestMap:
    """The positions, masks and metadata of `old`, whatever later turns have added, over the stretches of `new`."""
    stops = [span.stop for span in new.spans]
    spans = [
        Span(now.stretch, max(now.start, was.start), min(now.stop, was.stop), now.routed and was.routed, was.response)
        for was in old.spans
        for now in new.spans[bisect_right(stops, was.start) : bisect_right(stops, was.stop - 1) + 1]
        if now.start < was.stop
    ]
    # A segment that came later may have won some positions, and may be of other tokens.
    own = {stretch.segment_id for stretch in old.stretches}
    joined = old.joined or any(new.stretches[span.stretch].segment_id not in own for span in spans)
    return old._replace(stretches=new.stretches, spans=spans, joined=joined)
