"""Answering the charts' queries, and remembering the answers until their runs change."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from routelake.dashboard.live import LiveLake, LiveRun
from routelake.dashboard.queries import Query
from routelake.errors import InputError, NotFoundError
from routelake.query import results

# An open page looks for commits more often than this, so a chart seldom waits for the store.
_MAX_AGE = 10.0
_CACHED_ROWS = 500_000


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]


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

    @contextmanager
    def watching(self, cursor: DuckDBPyConnection) -> Iterator[DuckDBPyConnection]:
        with cursor:
            if self._cancelled:
                raise InputError("the query was cancelled")
            self._cursor = cursor
            yield cursor


class Charts:
    def __init__(self, live: LiveLake) -> None:
        self._live = live
        self._answers: dict[tuple[object, ...], Answer] = {}
        self._lock = threading.Lock()

    def answer(self, query: Query, canceller: Canceller | None = None) -> Answer:
        """A query that names no run is asked of each run in turn, so that finished runs answer from memory."""
        runs, canceller = self._live.look(_MAX_AGE), canceller or Canceller()
        for name in query.runs:
            if name not in runs and name not in (runs := self._live.look()):
                raise NotFoundError(f"there is no run {name!r} in this lake")
        groups = [[runs[name] for name in query.runs]] if query.runs else [[each] for each in runs.values()] or [[]]
        parts = [self._ask(query, group, canceller) for group in groups]
        return Answer(parts[0].columns, [row for part in parts for row in part.rows])

    def _ask(self, query: Query, runs: Sequence[LiveRun], canceller: Canceller) -> Answer:
        key = (query, *(each.version for each in runs))
        with self._lock:
            answer = self._answers.pop(key, None)
        if answer is None:
            try:
                with canceller.watching(self._live.cursor(runs)) as cursor:
                    cursor.execute(query.sql, dict(query.values))
                    answer = Answer(results.columns_of(cursor), cursor.fetchall())
            except duckdb.Error as error:
                raise InputError(results.cause(error)) from error
        with self._lock:
            self._answers[key] = answer
            size = sum(len(each.rows) + 100 for each in self._answers.values())
            while size > _CACHED_ROWS:
                size -= len(self._answers.pop(next(iter(self._answers))).rows) + 100
        return answer
