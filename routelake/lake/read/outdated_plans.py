"""Finding a plan's rows again after compaction has moved them, and gc has removed the files that it names."""

from bisect import bisect_right
from collections.abc import Mapping

from routelake.errors import NotFoundError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.format import keys
from routelake.lake.read.plan import Origin
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.request_map import RequestMap, Span
from routelake.lake.read.snapshot import Snapshot


def relocated(fetcher: Fetcher, origin: Origin, located: Mapping[int, RequestMap]) -> dict[int, RequestMap]:
    """Those of these requests that are still there, as they were located, in the files of now."""
    store = fetcher.store
    manifest = read_manifest(store, keys.run_folder(origin.run))
    if manifest is None:
        raise NotFoundError(f"there is no run {origin.run!r} in {store.url}: it was deleted, or this is another lake")
    if manifest.uid != origin.uid:
        return {}
    snapshot = Snapshot(store, manifest, fetcher, Catalog(store, manifest).refresh().as_of(origin.attempt))
    now = snapshot.surviving_gc(lambda newest: newest.maps({request.request_id for request in located.values()}))
    pairs = ((key, old, now.get(old.request_id)) for key, old in located.items())
    return {key: _moved(old, new) for key, old, new in pairs if new and _is_the_same(old, new)}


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
