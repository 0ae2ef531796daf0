"""Answering the charts' queries, and remembering the answers until their runs change."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import duckdb
from cachetools import LRUCache, cached
from duckdb import DuckDBPyConnection

from routelake.dashboard.live import LiveLake, LiveRun
from routelake.dashboard.queries import MAX_CANDIDATES, Query
from routelake.errors import InputError, NotFoundError
from routelake.lake.internal import RUN_FAULTS
from routelake.query import results
from routelake.query.unreadable import OutdatedError

# An open page looks for commits more often than this, so a chart seldom waits for the store.
_MAX_AGE = 10.0
_CACHED_ROWS = 500_000
_FEW, _LOOKUP_COST = 20, 10  # to look a request up costs about as much as to merge ten with the whole run


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    unreadable: Mapping[str, str] = field(default_factory=dict)  # the runs that it leaves out, and why


class Canceller:
    """Lets another thread stop a chart's work."""

    def __init__(self) -> None:
        self._cursor: DuckDBPyConnection | None = None
        self._cancelled = False

    def cancel(self) -> None:
        """Call it until the work has ended: an interrupt is lost if no query is running."""
        self._cancelled = True
        if cursor := self._cursor:
            with suppress(duckdb.Error):
                cursor.interrupt()

    def watch(self, cursor: DuckDBPyConnection) -> None:
        if self._cancelled:
            raise InputError("the query was cancelled")
        self._cursor = cursor


class Charts:
    def __init__(self, live: LiveLake) -> None:
        self._live = live
        self._remembered = cached(
            LRUCache(_CACHED_ROWS, lambda answer: len(answer.rows) + 100),
            key=lambda query, runs, canceller: (query, *(each.renewal for each in runs)),
            lock=threading.Lock(),
        )(self._ask)

    def answer(self, query: Query, canceller: Canceller | None = None) -> Answer:
        """A query that names no run is asked of each in turn: finished runs answer from memory, and bad ones not."""
        canceller = canceller or Canceller()
        if query.runs:
            return self._of_runs(query, query.runs, canceller)
        runs = self._live.look(_MAX_AGE)
        parts, unreadable = [], {name: str(error) for name, error in runs.unreadable.items()}
        for name in runs.found:
            try:
                parts.append(self._of_runs(query, [name], canceller))
            except NotFoundError:  # deleted since the last look
                continue
            except RUN_FAULTS as error:
                unreadable[name] = str(error).removeprefix(f"run {name!r} cannot be read: ")
        parts = parts or [self._remembered(query, [], canceller)]
        return Answer(parts[0].columns, [row for part in parts for row in part.rows], unreadable)

    def _of_runs(self, query: Query, names: Sequence[str], canceller: Canceller) -> Answer:
        try:
            return self._remembered(query, [self._live.find(name, _MAX_AGE) for name in names], canceller)
        except OutdatedError:  # compaction and gc have overtaken the last look
            return self._remembered(query, [self._live.find(name, 0) for name in names], canceller)

    def _ask(self, query: Query, runs: Sequence[LiveRun], canceller: Canceller) -> Answer:
        among = None if query.request is None else frozenset([query.request])
        if query.among:
            among = frozenset(request_id for (request_id,) in self._execute(query.among, runs, canceller).rows)
            if len(among) > min(MAX_CANDIDATES, _FEW + len(runs[0].tables.requests) // _LOOKUP_COST):
                among = None
        if among is not None:
            with suppress(*RUN_FAULTS):  # only the whole run can tell damage from compaction
                return self._execute(query, [self._live.narrowed(run, among) for run in runs], canceller)
        return self._execute(query, runs, canceller)

    def _execute(self, query: Query, runs: Sequence[LiveRun], canceller: Canceller) -> Answer:
        with self._live.cursor(runs) as cursor:
            canceller.watch(cursor)
            cursor.execute(query.sql, dict(query.values))
            return Answer(results.columns_of(cursor), cursor.fetchall())
