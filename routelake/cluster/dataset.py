"""A run as a Ray dataset."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import ray
import ray.data

from routelake.cluster.parts import split_requests
from routelake.lake.internal import PackedPlans, plans_of, read_plans, snapshot_of
from routelake.lake.routing import Routing
from routelake.lake.run import Run

_FIELDS = (
    *("request_id", "token_ids", "experts", "valid", "sampled", "logprobs", "policy_version"),
    *("complete", "step", "group", "finish_reason", "attempt", "parent", "episode"),
)


def read_run(run: Run, layers: Iterable[int] | None = None) -> ray.data.Dataset:
    """A row for each request that the run has now, with the fields of `Routing`. Labels and annotations are JSON."""
    snapshot = snapshot_of(run)
    chosen, fetcher = snapshot.check_layers(layers), snapshot.fetcher
    parts = [ray.put(PackedPlans(plans_of(snapshot, request_ids).values())) for request_ids in split_requests(snapshot)]

    def read(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for routing in read_plans(fetcher, [(plan, slice(None)) for plan in ray.get(parts[row["id"]])], chosen):
            if not isinstance(routing, Routing):
                raise routing
            maps = {name: json.dumps(getattr(routing, name)) for name in ("labels", "annotations")}
            yield {name: getattr(routing, name) for name in _FIELDS} | maps

    return ray.data.range(len(parts), override_num_blocks=max(len(parts), 1)).flat_map(read)
