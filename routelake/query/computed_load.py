"""The load that cost an engine work, which leaves out prefix-cache hits: what a placement of experts goes by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import NotFoundError
from routelake.lake.internal import Snapshot
from routelake.query import results
from routelake.query.connection import connect_snapshots

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Load = NDArray[np.int64]  # tokens by MoE layer and expert [L, E]

_FROM_ROLLUPS, _FROM_TOKENS, _STRETCH = range(3)  # the statements of sql/computed_load.sql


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


def computed_load(snapshot: Snapshot, wanted: LoadFilter) -> Load:
    if wanted.request_ids:
        snapshot.require(wanted.request_ids, snapshot.lookup(wanted.request_ids)[1]["request_id"].to_pylist())
    with connect_snapshots([snapshot]) as connection:
        query = _FROM_TOKENS if wanted.request_ids or wanted.prefix else _FROM_ROLLUPS
        return _parts(connection, snapshot, query, wanted, split=False, minutes=1)[0]


def load_over_time(connection: "DuckDBPyConnection", snapshot: Snapshot, wanted: LoadFilter) -> dict[int, Load]:
    """By step, in order. Load without a step comes first, in stretches of time, under keys below 0."""
    [minutes] = _ask(connection, snapshot, _STRETCH, wanted)
    return _parts(connection, snapshot, _FROM_ROLLUPS, wanted, split=True, minutes=int(minutes[0]))


def load_by_requests(connection: "DuckDBPyConnection", snapshot: Snapshot, wanted: LoadFilter) -> dict[int, Load]:
    """In a few lots of requests, each with whole groups. It scans the token files."""
    return _parts(connection, snapshot, _FROM_TOKENS, wanted, split=True)


def _parts(
    connection: "DuckDBPyConnection", snapshot: Snapshot, query: int, wanted: LoadFilter, **more: Any
) -> dict[int, Load]:
    shape = snapshot.manifest.shape
    part, layer, expert, tokens = _ask(connection, snapshot, query, wanted, **more)
    if not tokens.any():
        raise NotFoundError(f"run {snapshot.manifest.name!r} has no expert load that matches, prefix-cache hits aside")
    parts, number = np.unique(part, return_inverse=True)
    load = np.zeros((len(parts), shape.num_moe_layers, shape.num_experts), np.int64)
    load[number, np.searchsorted(shape.moe_layers, layer), expert] = tokens
    return dict(zip(parts.tolist(), load, strict=True))


def _ask(
    connection: "DuckDBPyConnection", snapshot: Snapshot, number: int, wanted: LoadFilter, **more: Any
) -> list[NDArray[Any]]:
    values = vars(wanted) | {
        "run": snapshot.manifest.name,
        "first_step": min((first for first, _ in wanted.steps), default=None),
        "last_step": max((last for _, last in wanted.steps), default=None),
        "steps": [list(bounds) for bounds in wanted.steps] or None,
        "labels": [list(pair) for pair in wanted.labels.items()] or None,
        "request_ids": list(wanted.request_ids) or None,
        **more,
    }
    query = connection.extract_statements(files(__package__).joinpath("sql", "computed_load.sql").read_text("utf-8"))[
        number
    ]
    with results.our_errors():
        executed = connection.execute(query, {name: values[name] for name in query.named_parameters})
        return list(executed.fetchnumpy().values())
