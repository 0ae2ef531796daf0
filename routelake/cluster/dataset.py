"""A run as a Ray dataset."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import ray
import ray.data

from routelake.cluster.parts import split_requests
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run

_FIELDS = (
    *("request_id", "token_ids", "experts", "valid", "sampled", "logprobs", "policy_version"),
    *("complete", "step", "group", "finish_reason"),
)


def read_run(run: Run, layers: Iterable[int] | None = None) -> ray.data.Dataset:
    """A row for each request that the run has now, with the fields of `Routing`. Labels and annotations are JSON."""
    snapshot = snapshot_of(run)
    chosen = snapshot.check_layers(layers)
    parts = [ray.put((snapshot.subset(request_ids), request_ids)) for request_ids in split_requests(snapshot)]

    def read(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
        part, request_ids = ray.get(parts[row["id"]])
        for routing in part.get_many(request_ids, chosen):
            maps = {name: json.dumps(getattr(routing, name)) for name in ("labels", "annotations")}
            yield {name: getattr(routing, name) for name in _FIELDS} | maps

    return ray.data.range(len(parts), override_num_blocks=max(len(parts), 1)).flat_map(read)
