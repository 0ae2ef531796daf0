"""The requests whose segments disagree on the tokens, and where. Only the token files show that."""

import threading
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.internal import Snapshot, column
from routelake.query.carried import changed_between

SCHEMA = pa.schema(
    {"request_id": pa.string(), "step": pa.int64(), "start": pa.int32(), "stop": pa.int32(), "message": pa.string()}
)

_TOKENS_AT_ONCE = 1 << 22
_NEWEST = 1000


def find(snapshot: Snapshot, request_ids: Collection[str]) -> pa.Table:
    if not request_ids:
        return SCHEMA.empty_table()
    requests = snapshot.lookup(request_ids)[1]
    requests = requests.filter(requests["joined"]).select(["request_id", "step", "tokens"])
    batch = np.cumsum(column(requests, "tokens")) // _TOKENS_AT_ONCE
    rows = []
    for first, end in pairwise(np.flatnonzero(np.diff(batch, prepend=-1, append=-2))):
        steps = dict(zip(*requests[first:end].select(["request_id", "step"]).to_pydict().values(), strict=True))
        for request_id, place in snapshot.conflict_places(steps).items():
            rows.append(dict(zip(SCHEMA.names, (request_id, steps[request_id], *place), strict=True)))
    return pa.Table.from_pylist(rows, SCHEMA)


class Watch:
    """The conflicts for the alert. It reads a request once, until that changes.

    It looks at the newest requests, and at those that compaction has not settled. Compaction never settles one whose
    overlapping segments disagree, so only an older turn that came without its history is out of sight.
    """

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._checked = pa.array([], pa.string())
        self._found = SCHEMA.empty_table()
        self._lock = threading.Lock()

    def at(self, snapshot: Snapshot, requests: pa.Table) -> pa.Table:
        joined = requests.select(["request_id", "captured_at"]).filter(requests["joined"])
        watched = joined["request_id"].combine_chunks()
        if snapshot.state.checkpoint and len(joined) > _NEWEST:
            newest = watched.take(pc.select_k_unstable(joined, _NEWEST, [("captured_at", "descending")]))
            unsettled = snapshot.merged_unsettled.segments["request_id"].combine_chunks()
            watched = watched.filter(pc.is_in(watched, pa.concat_arrays([newest, unsettled])))
        with self._lock:
            changed = self._snapshot and changed_between(self._snapshot, snapshot)
            is_new = pc.invert(pc.is_in(watched, self._checked[: 0 if changed is None else None]))
            is_new = pc.or_(is_new, pc.is_in(watched, pa.array(changed or (), pa.string())))
            kept = self._found.filter(pc.is_in(self._found["request_id"], watched.filter(pc.invert(is_new))))
            self._found = pa.concat_tables([kept, find(snapshot, watched.filter(is_new).to_pylist())]).combine_chunks()
            self._snapshot, self._checked = snapshot, watched
            return self._found
