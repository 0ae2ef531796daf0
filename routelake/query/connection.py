"""`connect`: a DuckDB connection with the views and macros over one snapshot of a lake."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from routelake.errors import RouteLakeError
from routelake.lake.format import packing
from routelake.lake.internal import ByRun, Snapshot, read_runs, snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.shape import ModelShape
from routelake.lake.store.files import FolderStore
from routelake.query import timelines
from routelake.query.bridge import Bridge
from routelake.query.file_cache import FileCache
from routelake.query.folders import Folders
from routelake.query.functions import Functions
from routelake.query.tables import CATALOG_TABLES, RunTables, runs_table
from routelake.query.unreadable import UnreadableRuns

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, Statement

logger = logging.getLogger("routelake")

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "dynamic_or_filter_threshold": 2048,  # up to this many spans name their files one by one, and not as a range
}
_FILES = ("catalog", "life", "tokens", "filters", "load", "load_alerts", "alerts", "scans", "compare")

# The optional arguments that the macros share: those over rollups, and those that scan tokens.
_CELL_FILTERS = ("phase", "labels", "cached", "source", "policy_version", "since", "until")
_LOAD_FILTERS = ("first_step", "last_step", *_CELL_FILTERS)
_SCAN_FILTERS = ("layer", *_LOAD_FILTERS)


def connect(
    lake: str | os.PathLike[str] | Lake, *, attempt: int | None = None, abandoned: bool = False
) -> "DuckDBPyConnection":
    """A new in-memory DuckDB connection whose views show the lake as it is now. Connect again to see later commits.

    With `attempt`, each run is shown as that attempt left it, or as it is now if it has had no later one. With
    `abandoned`, each earlier attempt of a run is shown too, as a run named "NAME@ATTEMPT".
    A run that cannot be read is left out, with a warning in the log, and a query that asks for it by name fails.
    """
    runs = read_runs(lake if isinstance(lake, Lake) else Lake(lake), snapshot_of)
    return connect_runs(runs, logger.warning, attempt, abandoned)


def connect_runs(
    runs: ByRun[Snapshot], warn: Callable[[str], None], attempt: int | None = None, abandoned: bool = False
) -> "DuckDBPyConnection":
    """Internal. `warn` hears of each run that is left out, now or during a later query."""
    shown = timelines.shown(runs, attempt, abandoned, warn)
    return connect_tables(_tables(shown), unreadable=runs.unreadable, warn=warn)


def connect_snapshots(
    snapshots: Sequence[Snapshot] | Mapping[str, Snapshot], settings: Mapping[str, Any] = {}
) -> "DuckDBPyConnection":
    """Internal. A connection that shows these runs alone, under their own names or the mapping's."""
    named = snapshots if isinstance(snapshots, Mapping) else {each.manifest.name: each for each in snapshots}
    return connect_tables(_tables(named), settings)


def _tables(snapshots: Mapping[str, Snapshot]) -> list[RunTables]:
    cache = FileCache()
    return [RunTables(snapshot, number, cache, name) for number, (name, snapshot) in enumerate(snapshots.items())]


def connect_tables(
    runs: Sequence[RunTables],
    settings: Mapping[str, Any] = {},
    unreadable: Mapping[str, RouteLakeError] = {},
    warn: Callable[[str], None] = logger.warning,
) -> "DuckDBPyConnection":
    """Internal. Connections that share a run's tables share what has been read and worked out for them."""
    import duckdb

    left_out = UnreadableRuns([run.name for run in runs], unreadable, warn)
    folders = Folders(runs, left_out)
    # Reads go through Python. With no network to wait for, more threads only fight for the GIL, and to check the
    # columns between two that are wanted costs more than a second read.
    local = all(isinstance(run.snapshot.store, FolderStore) for run in runs)
    connection = duckdb.connect(config=_SETTINGS | ({"async_threads": 2} if local else {}) | dict(settings))
    functions = Functions(runs, left_out, folders).register(connection)
    connection.register_filesystem(Bridge(folders.by_name(), kept=functions))
    connection.execute("SET GLOBAL parquet_metadata_cache = true")  # `routing` opens a file once for each layer
    if local:
        connection.execute("SET GLOBAL parquet_prefetch_column_gap = 0")
    connection.execute("CREATE SCHEMA internal")
    connection.from_arrow(runs_table(runs)).create("internal.runs")
    for statement in _statements(tuple(folders.token_shapes.items())):
        connection.execute(statement)
    return connection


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
    scripts += [_sql(name, **parts) for name in _FILES]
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
