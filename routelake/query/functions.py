"""What the views and macros ask of Python: sums of the rollups, conflicts, and whether a macro's arguments fit."""

import json
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from routelake.errors import InputError, NotFoundError, RouteLakeError
from routelake.lake.format.parquet import TIME
from routelake.lake.internal import Snapshot
from routelake.lake.shape import ModelShape
from routelake.query import conflicts, load_functions
from routelake.query.folders import Folders
from routelake.query.tables import RunTables
from routelake.query.unreadable import UnreadableRuns
from routelake.validation import whole_number

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SQL_TYPES = {
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    TIME: "TIMESTAMPTZ",
}


class Functions:
    def __init__(self, runs: Sequence[RunTables], left_out: UnreadableRuns, folders: Folders) -> None:
        self._runs = {run.name: run for run in runs}
        self._left_out = left_out
        self._folders = folders

    def register(self, connection: "DuckDBPyConnection") -> object:
        """Keep the result while the database lives. A cursor outlives its connection, but holds no function."""
        any_span, check = self._any_span, self._check
        create: Any = connection.create_function
        create("routelake_any_span", any_span, ["VARCHAR"], "BOOLEAN")
        create("routelake_check", check, ["VARCHAR"], "VARCHAR")
        kept: list[object] = [any_span, check]
        for name, (function, kinds, records) in self._of_records().items():
            returned = ", ".join(f'"{field.name}" {_SQL_TYPES[field.type]}' for field in records)
            create(f"routelake_{name}", function, kinds, f"STRUCT({returned})[]", type="arrow", null_handling="special")
            kept.append(function)
        return kept

    def _of_records(self) -> dict[str, tuple[Callable[..., pa.Array], list[str], pa.Schema]]:
        """The functions that give a list of records for each row. The first argument is the run."""
        load, text = load_functions, "VARCHAR"

        def each_run(read: Callable[..., pa.Table], records: pa.Schema, *kinds: str) -> Any:
            def function(*columns: pa.Array) -> pa.Array:
                return self._each_run(read, records, columns)

            parameters = [Parameter(f"_{number}", Parameter.POSITIONAL_ONLY) for number in range(1 + len(kinds))]
            vars(function)["__signature__"] = Signature(parameters)  # DuckDB counts them
            return function, [text, *kinds], records

        def by_key(read: Callable[..., pa.Table], records: pa.Schema, key: str, kind: str) -> Any:
            return lambda runs, keys: self._by_key(read, records, key, runs, keys), [text, kind], records

        return {
            "totals": each_run(load.totals, load.TOTALS, text),
            "balance": each_run(load.balance, load.BALANCE, text, text),
            "idle": each_run(load.idle, load.IDLE),
            "labels": each_run(load.labels, load.LABELS),
            "watched_conflicts": each_run(lambda run: run.watched_conflicts, conflicts.SCHEMA),
            "step_balance": by_key(load.balance_of_steps, load.BALANCE, "step", "BIGINT"),
            "conflict": by_key(
                lambda run, ids: conflicts.find(run.snapshot, ids), conflicts.SCHEMA, "request_id", text
            ),
        }

    def _read(self, run: str, read: Callable[..., pa.Table], records: pa.Schema, *arguments: Any) -> pa.Table:
        found = self._folders.from_files(run, lambda tables: read(tables, *arguments))
        return records.empty_table() if found is None else found

    def _each_run(self, read: Callable[..., pa.Table], records: pa.Schema, columns: Sequence[pa.Array]) -> pa.Array:
        rows = zip(*(each.to_pylist() for each in columns), strict=True)
        tables = [self._read(run, read, records, *arguments) for run, *arguments in rows]
        return _lists(pa.concat_tables(tables), list(map(len, tables)))

    def _by_key(
        self, read: Callable[..., pa.Table], records: pa.Schema, key: str, runs: pa.Array, keys: pa.Array
    ) -> pa.Array:
        """One read for all rows of a run, which a filter has already thinned out."""
        lists, list_of_row = list[pa.Array](), np.empty(len(runs), np.int64)
        for run in runs.unique().to_pylist():
            rows = pc.indices_nonzero(pc.equal(runs, run)).to_numpy()
            asked = keys.take(rows).unique()
            found = self._read(run, read, records, asked.to_pylist())
            owners = pc.index_in(found[key], asked).to_numpy()
            list_of_row[rows] = sum(len(each) for each in lists) + pc.index_in(keys.take(rows), asked).to_numpy()
            lists.append(
                _lists(found.take(np.argsort(owners, kind="stable")), np.bincount(owners, minlength=len(asked)))
            )
        return pa.concat_arrays(lists).take(list_of_row)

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
            is_attempt = isinstance(run, str) and run.rpartition("@")[0] in self._runs
            hint = "; earlier attempts are shown with abandoned=True, or --abandoned" if is_attempt else ""
            raise NotFoundError(f"there is no run {run!r} in this lake{hint}")
        return self._runs[run].snapshot


def _lists(records: pa.Table, lengths: ArrayLike) -> pa.Array:
    values = pa.StructArray.from_arrays([each.combine_chunks() for each in records.columns], records.column_names)
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)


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
