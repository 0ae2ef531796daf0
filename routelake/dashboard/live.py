"""A lake that is followed: each look reads only the commits made since the last."""

import itertools
import os
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from duckdb import DuckDBPyConnection

from routelake.errors import NotFoundError
from routelake.lake.internal import manifest_of, snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.lake.threads import parallel_map
from routelake.query.connection import connect_tables
from routelake.query.tables import RollupCache, RunTables

_FRESH_SECONDS = 1.0  # however many pages are open, the store is asked no more often
_CACHED_CONNECTIONS = 16


@dataclass(frozen=True)
class LiveRun:
    """A run at one moment. `version` changes with each commit, and with each start of the server."""

    run: Run
    tables: RunTables
    version: str


class LiveLake:
    def __init__(self, lake: Lake) -> None:
        self.url = lake.url
        self._lake = lake
        self._runs: Mapping[str, LiveRun] | None = None
        self._looked = -float("inf")
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._nonce = os.urandom(4).hex()
        self._rollups = RollupCache()
        self._connect = lru_cache(_CACHED_CONNECTIONS)(connect_tables)

    def look(self, max_age: float = _FRESH_SECONDS) -> Mapping[str, LiveRun]:
        """The runs by name, as they were at most `max_age` seconds ago."""
        runs = self._runs
        if runs is not None and time.monotonic() - self._looked < max_age:
            return runs
        with self._lock:
            if self._runs is None or time.monotonic() - self._looked >= max_age:
                followed = parallel_map(self._follow, self._lake.runs())
                self._runs = {each.run.name: each for each in followed if each}
                self._looked = time.monotonic()
            return self._runs

    def cursor(self, runs: Iterable[LiveRun]) -> DuckDBPyConnection:
        """For one thread. It shows these runs alone, so a commit to another run costs it nothing."""
        return self._connect(tuple(dict.fromkeys(each.tables for each in runs))).cursor()

    def _follow(self, run: Run) -> LiveRun | None:
        known = (self._runs or {}).get(run.name)
        if known and manifest_of(known.run) == manifest_of(run):
            run = known.run
        try:
            snapshot = snapshot_of(run)
        except NotFoundError:  # deleted since it was listed
            return None
        if known and known.tables.snapshot.state is snapshot.state:
            return known
        number = next(self._numbers)
        return LiveRun(run, RunTables(snapshot, number, self._rollups), f"{self._nonce}-{number}")
