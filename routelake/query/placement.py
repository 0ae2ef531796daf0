"""Expert load as the planners of expert placement take it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from routelake.errors import NotFoundError
from routelake.lake.internal import Snapshot
from routelake.query import results
from routelake.query.connection import connect_snapshots


@dataclass(frozen=True)
class LoadFilter:
    steps: Sequence[tuple[int, int]] = ()  # ranges that include both ends
    request_ids: Sequence[str] = ()
    prefix: str | None = None
    phase: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    source: str | None = None
    policy_version: int | None = None
    since: str | None = None
    until: str | None = None


def computed_load(snapshot: Snapshot, wanted: LoadFilter) -> NDArray[np.int64]:
    """Tokens by MoE layer and expert [L, E], without prefix-cache hits, which cost the engine no expert work."""
    run, shape = snapshot.manifest.name, snapshot.manifest.shape
    values = vars(wanted) | {
        "run": run,
        "first_step": min((first for first, _ in wanted.steps), default=None),
        "last_step": max((last for _, last in wanted.steps), default=None),
        "steps": [list(bounds) for bounds in wanted.steps] or None,
        "labels": [list(pair) for pair in wanted.labels.items()] or None,
        "request_ids": list(wanted.request_ids) or None,
    }
    if wanted.request_ids:
        snapshot.require(wanted.request_ids, snapshot.lookup(wanted.request_ids)[1]["request_id"].to_pylist())
    queries = files(__package__).joinpath("sql", "placement.sql").read_text("utf-8")
    load = np.zeros((shape.num_layers, shape.num_experts), np.int64)
    with results.our_errors(), connect_snapshots([snapshot]) as connection:
        from_rollups, from_tokens = connection.extract_statements(queries)
        query = from_tokens if wanted.request_ids or wanted.prefix else from_rollups
        for layer, expert, tokens in connection.execute(
            query, {name: values[name] for name in query.named_parameters}
        ).fetchall():
            load[layer, expert] = tokens
    if not load.any():
        raise NotFoundError(f"run {run!r} has no expert load that matches, prefix-cache hits aside")
    return load[list(shape.moe_layers)]
