"""`connect`: a DuckDB connection with the views over one snapshot of a lake."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake import packing, parquet, rollup, token_file
from routelake.lake.catalog import CatalogState
from routelake.lake.fetch import Fetcher
from routelake.lake.lake import Lake
from routelake.lake.manifest import Manifest
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.snapshot import Snapshot
from routelake.lake.threads import parallel_map
from routelake.query.bridge import Bridge
from routelake.query.tables import ROLLUPS, RunTables, run_tables

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Gives an empty lake's views their columns.
_NO_RUN = Manifest("none", ModelShape(1, 1, 1))


def connect(lake: str | os.PathLike[str] | Lake) -> "DuckDBPyConnection":
    """A new in-memory DuckDB connection whose views show the lake as it is now. Connect again to see later commits."""
    import duckdb

    lake = lake if isinstance(lake, Lake) else Lake(lake)
    snapshots = parallel_map(Run._snapshot, lake.runs())
    sources = snapshots or [Snapshot(lake._store, _NO_RUN, Fetcher(lake._store), CatalogState())]

    bridge = Bridge()
    bridge.add_folder(ROLLUPS, parquet.encode(rollup.SCHEMA, []))
    folders = {shape: f"tokens_{n}" for n, shape in enumerate(dict.fromkeys(s.manifest.shape for s in sources))}
    for shape, folder in folders.items():
        bridge.add_folder(folder, token_file.encode([], shape)[0])
    tables = [run_tables(snapshot, bridge, folders[snapshot.manifest.shape]) for snapshot in sources]

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.register_filesystem(bridge)
    connection.execute("SET GLOBAL parquet_metadata_cache = true")  # `routing` opens a file once for each layer
    connection.execute("CREATE SCHEMA internal")
    for name in (part.name for part in fields(RunTables)):
        table = pa.concat_tables(getattr(each, name) for each in tables)
        connection.from_arrow(table if snapshots else table.slice(0, 0)).create(f"internal.{name}")
    in_conflict = _conflict_finder({snapshot.manifest.name: snapshot for snapshot in snapshots})
    connection.create_function("routelake_in_conflict", in_conflict, ["VARCHAR", "VARCHAR"], "BOOLEAN", type="arrow")  # type: ignore[call-overload]
    for name in ("catalog", "load"):
        connection.execute(_sql(name))
    for shape, folder in folders.items():
        connection.execute(_sql("files", folder=folder, **_layout(shape, folder)))
    connection.execute(
        _sql(
            "tokens",
            **{f"any_{flag}": any(pc.any(t.spans[flag]).as_py() for t in tables) for flag in ("shared", "lends_ids")},
            all_tokens=" UNION ALL ".join(f"FROM internal.{folder}()" for folder in folders.values()),
            all_routing=" UNION ALL ".join(f"FROM internal.{folder}_routing()" for folder in folders.values()),
        )
    )
    return connection


def _sql(name: str, /, **parts: object) -> str:
    """A file of sql/, with its $names filled in. Only our own numbers and identifiers go there."""
    return Template(files(__package__).joinpath("sql", f"{name}.sql").read_text("utf-8")).substitute(parts)


def _layout(shape: ModelShape, folder: str) -> dict[str, object]:
    """The parts of files.sql that depend on the shape."""
    bits, lanes = packing.lane_bits(shape), packing.lanes_per_word(shape)
    words = [f"word_{number}" for number in range(packing.words_per_layer(shape))]
    layers = (
        f"SELECT file_id, segment_row, position, token_id, policy_version, {layer} AS layer, "
        + ", ".join(
            f"{column} AS {word}" for column, word in zip(packing.word_columns(shape, [layer]), words, strict=True)
        )
        + " FROM files"
        for layer in shape.moe_layers
    )
    cases = " ".join(f"WHEN slot < {(number + 1) * lanes} THEN {word}" for number, word in enumerate(words))
    return {
        "layers": "\n    UNION ALL ".join(layers),
        "word": f"CASE {cases} END" if len(words) > 1 else words[0],
        "top_k": shape.top_k,
        "lanes": lanes,
        "bits": bits,
        "mask": 2**bits - 1,
    }


def _conflict_finder(snapshots: Mapping[str, Snapshot]) -> Callable[[pa.Array, pa.Array], pa.Array]:
    """A conflict shows only in the token files, so they are read when a query asks for `status`, not before."""

    def in_conflict(runs: pa.Array, request_ids: pa.Array) -> pa.Array:
        pairs = list(zip(runs.to_pylist(), request_ids.to_pylist(), strict=True))
        asked = defaultdict(list)
        for run, request_id in pairs:
            asked[run].append(request_id)
        conflicts = {run: snapshots[run].conflicts(ids) for run, ids in asked.items()}
        return pa.array([request_id in conflicts[run] for run, request_id in pairs], pa.bool_())

    return in_conflict
