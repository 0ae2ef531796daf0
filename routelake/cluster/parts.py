"""Splitting a run's requests among tasks."""

import pyarrow.compute as pc

from routelake.cluster.tasks import cut
from routelake.lake.internal import Snapshot

PART_BYTES = 128 << 20  # of expert ids


def split_requests(snapshot: Snapshot) -> list[list[str]]:
    """Parts whose requests lie side by side in the token files, so that few row groups are read twice."""
    merged, shape = snapshot.merged, snapshot.manifest.shape
    longest = merged.segments.select(["request_id", "stop", "file", "segment_row"]).take(merged.first_segment[1:] - 1)
    ordered = longest.take(pc.sort_indices(longest, [("file", "ascending"), ("segment_row", "ascending")]))
    request_ids = ordered["request_id"].to_pylist()
    tokens = PART_BYTES // (shape.num_moe_layers * shape.top_k * shape.dtype.itemsize)
    return [request_ids[part] for part in cut(ordered["stop"].to_pylist(), tokens)]
