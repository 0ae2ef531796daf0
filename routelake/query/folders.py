"""The folders of the bridge: each catalog table, the token files of each shape, and the rollups, over all runs.

A query over the whole lake passes over an unreadable run, and one that asks for it by name must fail. DuckDB shows
which it is by the files that it opens. In a catalog table each run follows its *twin*: an empty file of a run whose
name is one character longer. No filter, or a range of names, opens both, in that order. A filter that spells the run's
name leaves the twin out. An unreadable run's file has one row that no view shows, and reading it decides the matter.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import pyarrow as pa

from routelake.errors import NotFoundError
from routelake.lake.format import parquet, rollup, token_file
from routelake.lake.format.manifest import Manifest
from routelake.lake.internal import RUN_FAULTS, empty_snapshot
from routelake.lake.shape import ModelShape
from routelake.lake.store import open_store
from routelake.query.bridge import Listing, Source, footer_apart, in_memory, run_partition
from routelake.query.file_cache import FileCache
from routelake.query.tables import CATALOG_TABLES, RunTables, encode
from routelake.query.unreadable import UnreadableRuns

_NO_RUN = Manifest("none", ModelShape(1, 1, 1))  # gives an empty lake's views their columns
# DuckDB sorts a listing. These come first in theirs, and a twin comes before its run.
_FIRST_RUN, _NO_FILE = "run=!", "file_id=-1"


class Folders:
    def __init__(self, runs: Sequence[RunTables], left_out: UnreadableRuns) -> None:
        shapes = dict.fromkeys(run.snapshot.manifest.shape for run in runs) or [_NO_RUN.shape]
        self.token_shapes = {f"tokens_{number}": shape for number, shape in enumerate(shapes)}
        self._runs = {run.name: run for run in runs}
        self._left_out = left_out
        self._twins_opened: set[str] = set()  # both since the last query was planned
        self._runs_opened: set[str] = set()
        self._listing = cache(lambda folder, num_left_out: self._list(folder))

    def by_name(self) -> dict[str, Callable[[], Listing]]:
        return {name: partial(self._plan, name) for name in (*CATALOG_TABLES, *self.token_shapes, "expert_load")}

    def _plan(self, folder: str) -> Listing:
        self._twins_opened.clear()
        self._runs_opened.clear()
        return self._listing(folder, len(self._left_out))

    def _list(self, folder: str) -> Listing:
        if folder in CATALOG_TABLES:
            return self._list_catalog(folder)
        if shape := self.token_shapes.get(folder):
            runs = [run for run in self._runs.values() if run.snapshot.manifest.shape == shape]
            return self._list_stored(runs, RunTables.list_tokens, _no_tokens(shape))
        return self._list_stored(list(self._runs.values()), RunTables.list_rollups, _no_rollup())

    def _list_catalog(self, table: str) -> Listing:
        listing: dict[str, Callable[[], Source]] = {_FIRST_RUN: partial(_no_rows, table)}
        for name in self._left_out.names:
            listing[run_partition(name + "\x01") + "/twin"] = partial(self._open_twin, table, name)
            once = cache(partial(self._open_catalog, table, name))
            listing[run_partition(name)] = partial(self._open_run, name, once)
        return listing

    def _open_twin(self, table: str, name: str) -> Source:
        self._twins_opened.add(name)
        return _no_rows(table)

    def _open_run(self, name: str, open_file: Callable[[], Source]) -> Source:
        self._runs_opened.add(name)
        return open_file()

    def _open_catalog(self, table: str, name: str) -> Source:
        run = self._runs.get(name)
        if source := run and self._left_out.from_catalog(run, lambda run: run.catalog_file(table)):
            return source
        body, footer = _hidden_row(table)

        def read(start: int, stop: int) -> bytes:
            self._left_out.pass_over(name, asked_for=name not in self._twins_opened)
            return body[start:stop]

        return footer_apart(Source(len(body), read), footer)

    def _list_stored(self, runs: list[RunTables], list_files: Callable[[RunTables], Listing], empty: Source) -> Listing:
        listing: dict[str, Callable[[], Source]] = {_NO_FILE: lambda: empty}
        for run in runs:
            files = self._left_out.from_catalog(run, list_files) or {}
            listing |= {name: self._unless_left_out(run, file, empty) for name, file in files.items()}
        return listing

    def _unless_left_out(self, run: RunTables, open_file: Callable[[], Source], empty: Source) -> Callable[[], Source]:
        """If its run turns out to be unreadable before DuckDB has seen a file, an empty one stands in."""
        seen = False

        def read(source: Source, start: int, stop: int) -> bytes:
            try:
                return source.read(start, stop)
            except RUN_FAULTS as error:
                raise self._left_out.explain(run, error) from None

        def opened() -> Source:
            nonlocal seen
            if seen or run.name not in self._left_out:
                try:
                    source = open_file()
                    seen = True
                    return Source(source.size, partial(read, source))
                except RUN_FAULTS as error:
                    explained = self._left_out.explain(run, error)
                    if seen or not isinstance(explained, NotFoundError):
                        raise explained from None
            # Where no span matches, DuckDB reads ahead in the files of runs that the query has no use for.
            self._pass_over(run.name)
            return empty

        return opened

    def from_files(self, name: str, read: Callable[[RunTables], pa.Table]) -> pa.Table | None:
        """For a function that reads a run's token files or rollups. None if the query may do without the run."""
        if name not in self._left_out:
            try:
                return read(self._runs[name])
            except RUN_FAULTS as error:
                if not isinstance(explained := self._left_out.explain(self._runs[name], error), NotFoundError):
                    raise explained from None
        self._pass_over(name)
        return None

    def _pass_over(self, name: str) -> None:
        self._left_out.pass_over(name, asked_for=name in self._runs_opened - self._twins_opened)


@cache
def _columns(table: str) -> pa.Schema:
    return getattr(RunTables(empty_snapshot(open_store("memory://none"), _NO_RUN), 0, FileCache()), table).schema


@cache
def _no_rows(table: str) -> Source:
    return in_memory(encode(_columns(table).empty_table()))


@cache
def _hidden_row(table: str) -> tuple[bytes, bytes]:
    """A file's body and its footer."""
    data = encode(pa.table({field.name: pa.nulls(1, field.type) for field in _columns(table)}), readable=False)
    size = token_file.TokenFile.describe("", data).footer_size
    return bytes(data[:-size]), bytes(data[-size:])


@cache
def _no_tokens(shape: ModelShape) -> Source:
    return in_memory(token_file.encode([], shape)[0])


@cache
def _no_rollup() -> Source:
    return in_memory(parquet.encode(rollup.SCHEMA, []))
