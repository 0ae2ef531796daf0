"""What the views and macros ask of Python: what only the token files show, and whether a macro's arguments fit."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import InputError, NotFoundError, RouteLakeError
from routelake.lake.internal import RUN_FAULTS, Snapshot
from routelake.lake.shape import ModelShape
from routelake.query.tables import RunTables
from routelake.query.unreadable import UnreadableRuns
from routelake.validation import whole_number

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class Functions:
    def __init__(self, runs: Sequence[RunTables], left_out: UnreadableRuns) -> None:
        self._runs = {run.name: run for run in runs}
        self._left_out = left_out

    def register(self, connection: "DuckDBPyConnection") -> object:
        """Keep the result while the database lives. A cursor outlives its connection, but holds no function."""
        in_conflict, any_span, check = self._in_conflict, self._any_span, self._check
        create: Any = connection.create_function
        create("routelake_in_conflict", in_conflict, ["VARCHAR", "VARCHAR"], "BOOLEAN", type="arrow")
        create("routelake_any_span", any_span, ["VARCHAR"], "BOOLEAN")
        create("routelake_check", check, ["VARCHAR"], "VARCHAR")
        return in_conflict, any_span, check

    def _in_conflict(self, runs: pa.Array, request_ids: pa.Array) -> pa.Array:
        """A conflict shows only in the token files, so they are read when a query asks for `status`, not before."""
        pairs = list(zip(runs.to_pylist(), request_ids.to_pylist(), strict=True))
        asked = defaultdict(list)
        for run, request_id in pairs:
            asked[run].append(request_id)
        conflicts = {}
        for run, ids in asked.items():
            try:
                conflicts[run] = self._runs[run].snapshot.conflicts(ids)
            except RUN_FAULTS as error:
                raise self._left_out.explain(self._runs[run].snapshot, error) from None
        return pa.array([request_id in conflicts[run] for run, request_id in pairs], pa.bool_())

    def _any_span(self, flag: str) -> bool:
        tables = (self._left_out.from_catalog(run, lambda run: run.spans) for run in self._runs.values())
        return any(spans is not None and pc.any(spans[flag]).as_py() for spans in tables)

    def _check(self, arguments: str) -> str:
        """JSON in and out. The answer names a problem, or says whether the run's rollups have all the labels."""
        given = json.loads(arguments)
        try:
            snapshot = self._snapshot(given["run"])
            _check_filters(snapshot, given)
            if "ranks" in given:
                _check_placement(snapshot.manifest.shape, given["ranks"], given["placement"])
            if "other" in given:
                _check_comparable(snapshot, self._snapshot(given["other"]), given.get("as_sets", False))
        except RouteLakeError as error:
            return json.dumps({"problem": str(error)})
        return json.dumps({"rolled_up": set(given.get("labels") or ()) <= set(snapshot.manifest.rollup_labels)})

    def _snapshot(self, run: object) -> Snapshot:
        if isinstance(run, str):
            self._left_out.refuse(run)
        if not isinstance(run, str) or run not in self._runs:
            raise NotFoundError(f"there is no run {run!r} in this lake")
        return self._runs[run].snapshot


def _check_filters(snapshot: Snapshot, given: dict[str, Any]) -> None:
    if given.get("phase") not in (None, "prompt", "response"):
        raise InputError(f"phase must be 'prompt' or 'response', not {given['phase']!r}")
    if given.get("layer") is not None:
        snapshot.check_layers([given["layer"]])


def _check_comparable(first: Snapshot, second: Snapshot, as_sets: bool) -> None:
    a, b = first.manifest, second.manifest
    if a.shape.num_experts != b.shape.num_experts or (as_sets and a.shape.top_k != b.shape.top_k):
        raise InputError(f"run {a.name!r} ({a.shape}) cannot be compared with run {b.name!r} ({b.shape})")


def _check_placement(shape: ModelShape, ranks: object, placement: list[Any] | None) -> None:
    num_ranks = whole_number("ranks", ranks, 1, 2**31 if placement else shape.num_experts)
    if placement is None:
        return
    if len(placement) == shape.num_layers:
        placement = [placement[layer] for layer in shape.moe_layers]
    elif len(placement) not in (1, shape.num_moe_layers):
        raise InputError(
            f"physical_to_logical_map has {len(placement)} rows: it needs one for each of the {shape.num_layers} "
            f"layers, one for each of the {shape.num_moe_layers} MoE layers, or one for all"
        )
    for layer, row in zip(shape.moe_layers, placement, strict=False):
        if wrong := set(row or ()) ^ set(range(shape.num_experts)):
            raise InputError(
                f"physical_to_logical_map must hold each of the experts 0 to {shape.num_experts - 1} and no other: "
                f"see expert {min(wrong, key=lambda expert: expert or 0)} in layer {layer}"
            )
        if len(row) % num_ranks:
            raise InputError(f"the {len(row)} physical experts of layer {layer} do not divide among {num_ranks} ranks")
