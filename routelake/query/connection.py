"""`connect`: a DuckDB connection with the views and macros over one snapshot of a lake."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from routelake.lake.catalog.commit_log import CatalogState
from routelake.lake.catalog.snapshot import Snapshot
from routelake.lake.format import packing, parquet, rollup, token_file
from routelake.lake.format.manifest import Manifest
from routelake.lake.internal import snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.shape import ModelShape
from routelake.lake.store import open_store
from routelake.lake.store.files import FolderStore
from routelake.lake.threads import parallel_map
from routelake.query.bridge import Bridge, Listing, Source, in_memory, run_partition
from routelake.query.functions import Functions
from routelake.query.tables import CATALOG_TABLES, RollupCache, RunTables, runs_table

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, Statement

# Gives an empty lake's views their columns.
_NO_RUN = Manifest("none", ModelShape(1, 1, 1))
_NO_FILE = "file_id=-1"

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "dynamic_or_filter_threshold": 2048,  # up to this many spans name their files one by one, and not as a range
}

# The optional arguments that the macros share: those over rollups, and those that scan tokens.
_CELL_FILTERS = ("phase", "labels", "cached", "source", "policy_version", "since", "until")
_LOAD_FILTERS = ("first_step", "last_step", *_CELL_FILTERS)
_SCAN_FILTERS = ("layer", *_LOAD_FILTERS)


def connect(lake: str | os.PathLike[str] | Lake) -> "DuckDBPyConnection":
    """A new in-memory DuckDB connection whose views show the lake as it is now. Connect again to see later commits."""
    lake = lake if isinstance(lake, Lake) else Lake(lake)
    return connect_snapshots(parallel_map(snapshot_of, lake.runs()))


def connect_snapshots(snapshots: Sequence[Snapshot], settings: Mapping[str, Any] = {}) -> "DuckDBPyConnection":
    """Internal. A connection that shows these runs alone."""
    rollups = RollupCache()
    return connect_tables([RunTables(snapshot, number, rollups) for number, snapshot in enumerate(snapshots)], settings)


def connect_tables(runs: Sequence[RunTables], settings: Mapping[str, Any] = {}) -> "DuckDBPyConnection":
    """Internal. Connections that share a run's tables share what has been read and worked out for them."""
    import duckdb

    shapes = dict.fromkeys(run.snapshot.manifest.shape for run in runs) or [_NO_RUN.shape]
    token_folders = {f"tokens_{number}": shape for number, shape in enumerate(shapes)}
    folders: dict[str, Callable[[], Listing]] = {name: partial(_list_catalog, runs, name) for name in CATALOG_TABLES}
    folders |= {folder: partial(_list_tokens, runs, shape) for folder, shape in token_folders.items()}
    folders["expert_load"] = partial(_list_rollups, runs)

    # Reads go through Python. With no network to wait for, more threads only fight for the GIL.
    local = all(isinstance(run.snapshot.store, FolderStore) for run in runs)
    connection = duckdb.connect(config=_SETTINGS | ({"async_threads": 2} if local else {}) | dict(settings))
    connection.register_filesystem(Bridge(folders, kept=Functions(runs).register(connection)))
    connection.execute("SET GLOBAL parquet_metadata_cache = true")  # `routing` opens a file once for each layer
    connection.execute("CREATE SCHEMA internal")
    connection.from_arrow(runs_table([run.snapshot for run in runs])).create("internal.runs")
    for statement in _statements(tuple(token_folders.items())):
        connection.execute(statement)
    return connection


def _list_catalog(runs: Sequence[RunTables], name: str) -> Listing:
    listing = {run_partition(run.snapshot.manifest.name): partial(run.catalog_file, name) for run in runs}
    return {"run=none": partial(_no_run().catalog_file, name), **listing}


def _list_tokens(runs: Sequence[RunTables], shape: ModelShape) -> Listing:
    listings = [run.list_tokens() for run in runs if run.snapshot.manifest.shape == shape]
    return {_NO_FILE: partial(_no_tokens, shape)} | {name: file for each in listings for name, file in each.items()}


def _list_rollups(runs: Sequence[RunTables]) -> Listing:
    return {_NO_FILE: _no_rollup} | {name: file for run in runs for name, file in run.list_rollups().items()}


@cache
def _no_run() -> RunTables:
    store = open_store("memory://none")
    return RunTables(Snapshot(store, _NO_RUN, Fetcher(store), CatalogState()), 0, RollupCache())


@cache
def _no_tokens(shape: ModelShape) -> Source:
    return in_memory(bytes(token_file.encode([], shape)[0]))


@cache
def _no_rollup() -> Source:
    return in_memory(parquet.encode(rollup.SCHEMA, []))


@lru_cache(8)
def _statements(token_folders: tuple[tuple[str, ModelShape], ...]) -> list["Statement"]:
    """Parsing takes a third of the time to connect, so a process does it once."""
    import duckdb

    return duckdb.extract_statements(_script(token_folders))


def _script(token_folders: tuple[tuple[str, ModelShape], ...]) -> str:
    """The files of sql/, with their $names filled in. Only our own numbers and identifiers go there."""
    parts: dict[str, object] = {}
    for part, source in {"all_tokens": "tokens", "all_routing": "routing", "all_lists": "lists(chosen)"}.items():
        parts[part] = " UNION ALL ".join(f"FROM internal.{folder}_{source}" for folder, _ in token_folders)
    for group, names in {"cell": _CELL_FILTERS, "load": _LOAD_FILTERS, "scan": _SCAN_FILTERS}.items():
        parts[f"{group}_filters"] = ", ".join(f"{name} := NULL" for name in names)
        parts[f"same_{group}_filters"] = ", ".join(f"{name} := {name}" for name in names)
    scripts = [_sql("table", name=name) for name in CATALOG_TABLES]
    scripts += [_sql("files", folder=folder, **_layout(shape)) for folder, shape in token_folders]
    scripts += [_sql(name, **parts) for name in ("catalog", "tokens", "filters", "load", "alerts", "scans", "compare")]
    return "\n".join(scripts)


def _sql(name: str, /, **parts: object) -> str:
    return Template(files(__package__).joinpath("sql", f"{name}.sql").read_text("utf-8")).substitute(parts)


def _layout(shape: ModelShape) -> dict[str, object]:
    """The parts of files.sql that depend on the shape."""
    bits, lanes = packing.lane_bits(shape), packing.lanes_per_word(shape)
    mask = 2**bits - 1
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
    experts = (f"(({words[slot // lanes]} >> {slot % lanes * bits}) & {mask})::INTEGER" for slot in range(shape.top_k))
    return {
        "layers": "\nUNION ALL ".join(layers),
        "word": f"CASE {cases} END" if len(words) > 1 else words[0],
        "experts": ", ".join(experts),
        "top_k": shape.top_k,
        "lanes": lanes,
        "bits": bits,
        "mask": mask,
    }
