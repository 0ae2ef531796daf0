"""A lake that is followed: each look reads only the commits made since the last."""

import itertools
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import duckdb
from cachetools import LRUCache, cached
from duckdb import DuckDBPyConnection

from routelake.errors import InputError, NotFoundError
from routelake.lake.internal import ByRun, manifest_of, read_runs, snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.query import results
from routelake.query.connection import connect_tables
from routelake.query.file_cache import FileCache
from routelake.query.tables import RunTables

_FRESH_SECONDS = 1.0  # however many pages are open, the store is asked no more often
_RENEW_SECONDS = 60.0  # a silent writer, or overdue upkeep, is an alert that no commit brings
_CACHED_CONNECTIONS, _CACHED_ATTEMPTS = 16, 4
_ATTEMPT = re.compile(r"(.+)@(0|[1-9][0-9]{0,9})", re.DOTALL)


@dataclass(frozen=True)
class LiveRun:
    """A run at one moment. `version` changes with each commit and each server, and `renewal` each minute too."""

    run: Run
    tables: RunTables
    renewal: str
    version: str
    made_at: float


class LiveLake:
    def __init__(self, lake: Lake) -> None:
        self.url = lake.url
        self._lake = lake
        self._runs: ByRun[LiveRun] = ByRun({}, {})
        self._looked = -float("inf")
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._nonce = os.urandom(4).hex()
        self._files = FileCache()
        self._connections = LRUCache[tuple[RunTables, ...], DuckDBPyConnection](_CACHED_CONNECTIONS)
        self._cache_lock = threading.Lock()
        self._connect = cached(self._connections, lambda tables: tables, self._cache_lock)(connect_tables)
        self._attempts = LRUCache[tuple[str, str], LiveRun](_CACHED_ATTEMPTS)
        self.narrowed = cached(
            LRUCache[tuple[str, str, frozenset[str]], LiveRun](_CACHED_CONNECTIONS),
            lambda run, request_ids: (run.version, run.tables.name, request_ids),
            threading.Lock(),
        )(self._narrow)

    def look(self, max_age: float = _FRESH_SECONDS) -> ByRun[LiveRun]:
        """The runs as they were at most `max_age` seconds ago. An unreadable one is tried again at each look."""
        if time.monotonic() - self._looked >= max_age:
            with self._lock:
                if time.monotonic() - self._looked >= max_age:
                    before, self._runs = self._runs, read_runs(self._lake, self._follow)
                    self._forget(_tables_of(before) - _tables_of(self._runs))
                    self._looked = time.monotonic()
        return self._runs

    def find(self, name: str, max_age: float) -> LiveRun:
        """NAME@N is a run as its attempt N left it, unless a run has that name."""
        if name not in (runs := self.look(max_age)).found and (past := self._abandoned(runs, name)):
            return past
        if name not in runs.found and name not in (runs := self.look()).found:
            error = runs.unreadable.get(name)
            if error is None:
                raise NotFoundError(f"there is no run {name!r} in this lake")
            raise type(error)(f"run {name!r} cannot be read: {error}")
        return runs.found[name]

    @contextmanager
    def cursor(self, runs: Iterable[LiveRun]) -> Iterator[DuckDBPyConnection]:
        """For one thread. It shows these runs alone, so a commit to another run costs it nothing."""
        tables = tuple(dict.fromkeys(each.tables for each in runs))
        try:
            with self._connect(tables).cursor() as cursor:
                yield cursor
        except duckdb.Error as error:
            ours = results.as_ours(error)
            if not isinstance(ours, InputError):  # a connection gives a run up for good, and it may yet be mended
                with self._cache_lock:
                    self._connections.pop(tables, None)
            raise ours from error

    def _abandoned(self, runs: ByRun[LiveRun], name: str) -> LiveRun | None:
        named = _ATTEMPT.fullmatch(name) if name not in runs.unreadable else None
        now = runs.found.get(named[1]) if named else None
        if not named or not now or int(named[2]) >= now.tables.snapshot.attempt:
            return None
        key, renewal = (manifest_of(now.run).uid, name), f"{now.renewal}@{named[2]}"
        with self._cache_lock:
            known = self._attempts.get(key)
            if known is None or known.renewal != renewal:
                snapshot, number = now.tables.snapshot.as_of(int(named[2])), next(self._numbers)
                tables = known.tables.followed_by(snapshot, number) if known else None
                tables = tables or RunTables(snapshot, number, self._files, name)
                known = self._attempts[key] = replace(now, tables=tables, renewal=renewal)
            return known

    def _narrow(self, run: LiveRun, request_ids: frozenset[str]) -> LiveRun:
        """The run with these requests alone, so that a question about them costs the same in a run of any size."""
        snapshot = run.tables.snapshot.subset(request_ids)
        return replace(run, tables=RunTables(snapshot, next(self._numbers), self._files, run.tables.name))

    def _follow(self, run: Run) -> LiveRun:
        known = self._runs.found.get(run.name)
        known = known if known and manifest_of(known.run) == manifest_of(run) else None
        run = known.run if known else run
        snapshot, now = snapshot_of(run), time.monotonic()
        same = known if known and known.tables.snapshot.state is snapshot.state else None
        if same and now - same.made_at < _RENEW_SECONDS:
            return same
        number = next(self._numbers)
        tables = known.tables.followed_by(snapshot, number) if known else RunTables(snapshot, number, self._files)
        renewal = f"{self._nonce}-{number}"
        return LiveRun(run, tables, renewal, same.version if same else renewal, now)

    def _forget(self, outdated: set[RunTables]) -> None:
        """A connection holds its tables, which in a large run take hundreds of megabytes."""
        with self._cache_lock:
            for tables in [each for each in self._connections if outdated.intersection(each)]:
                del self._connections[tables]


def _tables_of(runs: ByRun[LiveRun]) -> set[RunTables]:
    return {each.tables for each in runs.found.values()}
