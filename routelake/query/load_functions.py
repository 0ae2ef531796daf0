"""`LoadSums` as functions that SQL calls. Each takes a run, and returns a list of records for SQL to unnest."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from routelake.lake.format.parquet import TIME
from routelake.query.load_sums import MEASURES
from routelake.query.rollup_shares import NONE, CellFilter, Period
from routelake.query.tables import RunTables

_COUNTED = {"attempt": pa.int32(), "dead_experts": pa.int64(), "hot_experts": pa.int64()}
_PERIOD = {"step": pa.int64(), "began_at": TIME}

TOTALS = pa.schema({"layer": pa.int32(), "expert": pa.int32(), "tokens": pa.int64()})
BALANCE = pa.schema(_PERIOD | {"layer": pa.int32()} | {name: _COUNTED.get(name, pa.float64()) for name in MEASURES})
IDLE = pa.schema([*pa.schema(_PERIOD), *TOTALS])
LABELS = pa.schema({"key": pa.string(), "value": pa.string()})


def totals(run: RunTables, filters: str) -> pa.Table:
    """`filters` is the JSON of `internal.cell_filters`."""
    load = run.load.totals(*_parsed(run, json.loads(filters)))
    if load is None:
        return TOTALS.empty_table()
    layer, expert = np.indices(load.shape).reshape(2, -1)
    return pa.table([np.array(run.snapshot.manifest.shape.moe_layers)[layer], expert, load.ravel()], schema=TOTALS)


def balance(run: RunTables, filters: str, per: str) -> pa.Table:
    return _balance(run, *_parsed(run, json.loads(filters)), per)


def balance_of_steps(run: RunTables, steps: Sequence[int | None]) -> pa.Table:
    return _balance(run, CellFilter(), [NONE if step is None else step for step in steps], "step")


def idle(run: RunTables) -> pa.Table:
    found = run.load.idle()
    columns = np.array([rest for _, *rest in found], np.int64).reshape(-1, 3).T
    return pa.table([*_periods([period for period, *_ in found], 1), *columns], schema=IDLE)


def labels(run: RunTables) -> pa.Table:
    return pa.Table.from_pylist([{"key": key, "value": value} for key, value in sorted(run.load.labels())], LABELS)


def _balance(run: RunTables, wanted: CellFilter, steps: Collection[int], per: str) -> pa.Table:
    layers = run.snapshot.manifest.shape.moe_layers
    periods, measures = run.load.measures(wanted, steps, per)
    columns = [*_periods(periods, len(layers)), np.tile(layers, len(periods)), *measures.reshape(-1, len(MEASURES)).T]
    return pa.table(columns, BALANCE.names).cast(BALANCE)


def _periods(periods: list[Period], times: int) -> list[pa.Array]:
    steps, minutes = np.array(periods, np.int64).reshape(-1, 2).repeat(times, axis=0).T.copy()
    return [pa.array(steps, mask=steps == NONE), pa.array(minutes * 60_000_000, TIME, mask=minutes == NONE)]


def _parsed(run: RunTables, given: dict[str, Any]) -> tuple[CellFilter, Collection[int]]:
    first, last, steps = given.pop("first_step"), given.pop("last_step"), run.load.steps
    if (first, last) != (None, None):
        low, high = max(first or 0, 0), math.inf if last is None else last
        steps = [step for step in steps if low <= step <= high]
    given["labels"] = tuple(sorted((given["labels"] or {}).items()))
    return CellFilter(**given), steps
