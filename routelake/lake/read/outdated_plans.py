"""Finding a plan's rows again after compaction has moved them, and gc has removed the files that it names."""

from bisect import bisect_right
from collections.abc import Sequence

from routelake.errors import NotFoundError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.format import keys
from routelake.lake.read.locating import plans_of
from routelake.lake.read.plan import Plan
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.request_map import RequestMap, Span
from routelake.lake.read.snapshot import Snapshot


def relocated(fetcher: Fetcher, plans: Sequence[Plan]) -> dict[Plan, RequestMap]:
    """Those of one run's requests that are still there, as they were located, in the files of now."""
    store, origin = fetcher.store, plans[0]._origin
    manifest = read_manifest(store, keys.run_folder(origin.run))
    if manifest is None:
        raise NotFoundError(f"there is no run {origin.run!r} in {store.url}: it was deleted, or this is another lake")
    if manifest.uid != origin.uid:
        return {}
    state, moved = Catalog(store, manifest).refresh(), {}
    for attempt in {plan.attempt for plan in plans}:
        own = [plan for plan in plans if plan.attempt == attempt]
        now = plans_of(Snapshot(store, manifest, fetcher, state.as_of(attempt)), (plan.request_id for plan in own))
        for plan in own:
            if (new := now.get(plan.request_id)) and _is_the_same(plan._map, new._map):
                moved[plan] = _moved(plan._map, new._map)
    return moved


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
    return old._replace(stretches=new.stretches, spans=spans)
