"""The SQL box. Queries run in a process of their own, because DuckDB's limits on time and memory have gaps.

Each query gets a new connection that can read the lake's snapshot and nothing else, and cannot be reconfigured.
"""

import math
import multiprocessing
import queue
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import duckdb
import psutil

from routelake.dashboard.live import LiveLake, LiveRun
from routelake.errors import InputError, RouteLakeError
from routelake.lake.internal import ByRun
from routelake.lake.lake import Lake
from routelake.query import results
from routelake.query.bridge import PROTOCOL
from routelake.query.connection import connect_tables

_AT_ONCE = 4
_WATCH_SECONDS = 0.02
_READING_START = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(?:PIVOT|SELECT|FROM|WITH)\b", re.DOTALL | re.IGNORECASE)
_LOCK_DOWN = f"""
SET http_proxy = 'none';  -- else it is the environment's, with any password, and shows in duckdb_settings()
SET allowed_directories = ['{PROTOCOL}://'];
SET enable_external_access = false;
SET disabled_filesystems = 'LocalFileSystem';
SET lock_configuration = true;
"""
_SETTINGS = {
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "temp_directory": "",
}


@dataclass(frozen=True)
class Limits:
    seconds: float = 30.0
    rows: int = 10_000
    memory_bytes: int = 2 << 30  # on top of what the process holds before the query
    result_bytes: int = 16 << 20


@dataclass(frozen=True)
class Result:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool
    warnings: list[str]  # of the runs that were left out


class Sandbox:
    """Runs up to `_AT_ONCE` queries side by side, each in a process that no other is using."""

    def __init__(self, url: str, limits: Limits) -> None:
        self._limits = limits
        self._workers = [_Worker(url) for _ in range(_AT_ONCE)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()  # last in, first out: a process starts only if needed
        for worker in self._workers:
            self._idle.put(worker)

    def run(self, query: str, cancelled: Callable[[], bool] = lambda: False) -> Result:
        try:
            worker = self._idle.get(timeout=self._limits.seconds)
        except queue.Empty:
            raise InputError("the SQL box is busy with other queries: try again") from None
        try:
            reply = worker.exchange(query, self._limits, cancelled)
        except BaseException:
            worker.close()
            raise
        finally:
            self._idle.put(worker)
        if isinstance(reply, str):
            raise InputError(reply)
        return reply

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class _Worker:
    """A process that stays for the next query, unless it broke a limit."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._process: tuple[BaseProcess, Connection] | None = None

    def close(self) -> None:
        if worker := self._process:
            self._process = None
            worker[0].kill()
            worker[0].join()
            worker[1].close()

    def exchange(self, query: str, limits: Limits, cancelled: Callable[[], bool]) -> Result | str:
        try:
            process, pipe = self._process if self._process and self._process[0].is_alive() else self._start(limits)
            usage = psutil.Process(process.pid)
            max_bytes, deadline = usage.memory_info().rss + limits.memory_bytes, time.monotonic() + limits.seconds
            pipe.send(query)
            while not pipe.poll(_WATCH_SECONDS):
                if cancelled():
                    raise InputError("the query was cancelled")
                if time.monotonic() > deadline:
                    raise InputError(f"the query passed the limit of {limits.seconds:g} s; routelake sql has none")
                if usage.memory_info().rss > max_bytes:
                    raise InputError(_memory_message(limits))
            reply: Result | str = pipe.recv()
        except (EOFError, OSError, psutil.Error) as error:
            raise InputError("the query's process ended before it could answer") from error
        return reply

    def _start(self, limits: Limits) -> tuple[BaseProcess, Connection]:
        self.close()
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._url, limits), daemon=True)
        process.start()
        theirs.close()
        self._process = process, ours
        ours.recv()  # it is ready: its imports count against no limit
        return process, ours


def _memory_message(limits: Limits) -> str:
    return f"the query passed the limit of {limits.memory_bytes >> 20:,} MiB of memory; routelake sql has none"


def _serve(pipe: Connection, url: str, limits: Limits) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server hears Ctrl-C too, and ends this process
    live = LiveLake(Lake(url))
    pipe.send(None)
    with suppress(EOFError, BrokenPipeError):
        while True:
            query = pipe.recv()
            try:
                pipe.send(_execute(live, query, limits))
            except duckdb.OutOfMemoryException:
                pipe.send(_memory_message(limits))
            except (duckdb.Error, RouteLakeError) as error:
                pipe.send(results.message(error)[:2000])


def _execute(live: LiveLake, query: str, limits: Limits) -> Result:
    settings = _SETTINGS | {"memory_limit": f"{limits.memory_bytes * 3 // 4}B"}
    runs, warnings = live.look(0), list[str]()
    tables = [each.tables for each in runs.found.values()]
    tables += [live.find(name, math.inf).tables for name in _attempts_named(runs, query)]
    with connect_tables(tables, settings, runs.unreadable, warnings.append) as connection:
        connection.execute(_LOCK_DOWN)
        statements = connection.extract_statements(query)
        if len(statements) != 1:
            raise InputError(f"the SQL box takes one statement, not {len(statements)}")
        if not _reads_only(statements[0]):
            raise InputError("the SQL box is read-only: it takes SELECT, FROM, PIVOT, DESCRIBE, SHOW and EXPLAIN")
        connection.execute(statements[0])
        columns, rows, size = results.columns_of(connection), list[tuple[Any, ...]](), 0
        for row in results.rows_of(connection):
            size += len(results.to_json(row))
            if len(rows) == limits.rows or size > limits.result_bytes:
                return Result(columns, rows, truncated=True, warnings=warnings)
            rows.append(row)
        return Result(columns, rows, truncated=False, warnings=warnings)


def _attempts_named(runs: ByRun[LiveRun], query: str) -> list[str]:
    """A query sees an abandoned attempt only if it spells out 'NAME@N', so that no sum over the lake counts twice."""
    names = (f"{name}@{number}" for name, run in runs.found.items() for number in range(run.tables.snapshot.attempt))
    free = (name for name in names if name not in runs.found and name not in runs.unreadable)
    return [name for name in free if "'" + name.replace("'", "''") + "'" in query]


def _reads_only(statement: duckdb.Statement) -> bool:
    """This is for a clear message. Whatever slips by could change only a connection that is then thrown away."""
    is_pivot = statement.type.name == "MULTI" and bool(_READING_START.match(statement.query))
    return is_pivot or statement.type.name in ("SELECT", "EXPLAIN")
