"""SQL over a lake against plain DuckDB: `python -m benchmarks.sql FOLDER [PART ...]`.

- like_for_like: each way of answering against the same way without routelake. Our rollups stand against a table of
  counts that was made beforehand, and our scans against scans of the same routing as nested lists.
- verification: our scans against themselves with the checks taken out, in a folder and on MinIO.
- uncompacted: the heatmap of a run that is not compacted, with 10% resent: how many times quicker than a plain scan.

Every timing opens a new connection from the lake's path, so nothing of a lake is cached but by the operating system.
The sides take turns, and must give the same answer.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np

import routelake
from benchmarks import common, sql_data
from routelake.query.bridge import Source

REPEATS = 5

HEATMAP = "SELECT layer, expert, tokens FROM expert_totals('bench') WHERE tokens > 0 ORDER BY ALL"
BALANCE = "SELECT step, layer, max_vio, cv, entropy FROM layer_balance WHERE run = 'bench' ORDER BY step, layer"
ONE_LAYER = "SELECT expert, count(*) FROM routing WHERE run = 'bench' AND layer = 12 GROUP BY ALL ORDER BY ALL"
ALL_LAYERS = "SELECT layer, expert, count(*) FROM routing WHERE run = 'bench' {} GROUP BY ALL ORDER BY ALL"

# The fastest of four ways to flatten the lists.
_FLAT = "SELECT step, layer::UTINYINT AS layer, unnest(experts[layer + 1]) AS expert FROM lists, range(24) AS t(layer)"
# By name: our query, plain DuckDB's, and how often each is timed.
LIKE_FOR_LIKE = {
    "heatmap from counts": (HEATMAP, "SELECT layer, expert, sum(n) FROM counts GROUP BY ALL ORDER BY ALL", REPEATS),
    "balance from counts": (
        BALANCE,
        """SELECT
            step, layer, max(n) / (sum(n) / 32) - 1, sqrt(32 * sum(n * n) / sum(n) ** 2 - 1),
            ln(sum(n)) - sum(n * ln(n)) / sum(n)
        FROM counts GROUP BY ALL ORDER BY step, layer""",
        REPEATS,
    ),
    "one layer by a scan": (
        ONE_LAYER,
        "SELECT expert, count(*) FROM (SELECT unnest(experts[13]) AS expert FROM lists) GROUP BY ALL ORDER BY ALL",
        1,
    ),
    "heatmap by a scan": (
        ALL_LAYERS.format(""),
        f"SELECT layer, expert, count(*) FROM ({_FLAT}) GROUP BY ALL ORDER BY ALL",
        1,
    ),
}
VERIFIED = {
    "one layer": ONE_LAYER,
    "one layer of ten steps": ONE_LAYER.replace("AND", "AND step BETWEEN 10 AND 19 AND"),
    "all layers of one step": ALL_LAYERS.format("AND step = 10"),
    "one request": ALL_LAYERS.format("AND request_id = 'step-10/request-50'"),
}


def in_turns(sides: list[Callable[[], list]], repeats: int = REPEATS) -> np.ndarray:
    """Seconds by the clock and of CPU in all threads: [sides, 2, repeats]."""
    times = np.empty((len(sides), 2, repeats))
    for repeat in range(repeats):
        answers = []
        for side, ask in enumerate(sides):
            began = time.perf_counter(), time.process_time()
            answers.append(ask())
            times[side, :, repeat] = time.perf_counter() - began[0], time.process_time() - began[1]
        assert answers[0]
        for answer in answers[1:]:
            np.testing.assert_allclose(np.array(answer, float), np.array(answers[0], float))
    return times


def compared(first: np.ndarray, second: np.ndarray, names: tuple[str, str] = ("seconds", "baseline")) -> dict:
    """The medians of two sides' times, and the first over the second, round by round."""
    medians = dict(zip(names, np.median([first[0], second[0]], axis=1).tolist(), strict=True))
    clock, cpu = (first / second).tolist()
    return medians | common.spread(clock) | {"cpu_ratio": statistics.median(cpu)}


def against(ours: Callable[[], list], baseline: Callable[[], list], repeats: int = REPEATS) -> dict:
    return compared(*in_turns([ours, baseline], repeats))


def ask_lake(path: Path | str, query: str) -> list:
    with routelake.connect(path) as connection:
        return connection.sql(query).fetchall()


def ask_unverified(path: Path | str, query: str) -> list:
    """DuckDB gets the token files' bytes straight from the store, and gathers its reads as it sees fit."""

    def as_stored(store, file, cache) -> Source:
        return Source(file.file_size, lambda start, stop: store.get(file.file, (start, stop)))

    with mock.patch("routelake.query.token_files.verified", as_stored), routelake.connect(path) as connection:
        connection.execute("RESET GLOBAL parquet_prefetch_column_gap")
        return connection.sql(query).fetchall()


def ask_plain(query: str, **tables: Path) -> list:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        for name, path in tables.items():
            if name in query:
                connection.read_parquet(str(path)).create_view(name)
        return connection.sql(query).fetchall()


def like_for_like(folder: Path) -> list[dict]:
    lake, lists, counts = sql_data.prepare(folder, "compacted", "lists.parquet", "counts.parquet")
    ask_lake(lake, "FROM internal.runs")  # the imports, and the parsing of our SQL
    plain = partial(ask_plain, lists=lists, counts=counts)
    return [
        {"query": name} | against(partial(ask_lake, lake, ours), partial(plain, theirs), repeats)
        for name, (ours, theirs, repeats) in LIKE_FOR_LIKE.items()
    ]


def verification(folder: Path) -> list[dict]:
    compacted, resent = sql_data.prepare(folder, "compacted", "resent-1")
    with common.minio() as bucket:
        store = routelake.Lake(on_minio := f"{bucket}/compacted")._store
        for file in filter(Path.is_file, compacted.rglob("*")):
            store.put(file.relative_to(compacted).as_posix(), file.read_bytes())
        ask_lake(on_minio, "FROM internal.runs")
        return [
            {"query": name, "lake": lake} | against(partial(ask_lake, url, query), partial(ask_unverified, url, query))
            for lake, url in {"compacted": compacted, "resent-1": resent, "compacted, MinIO": on_minio}.items()
            for name, query in VERIFIED.items()
            if url != on_minio or name != "one layer"  # which would take minutes
        ]


def uncompacted(folder: Path) -> list[dict]:
    """The ratio is the scan's time over ours. A round has one scan, and the median of three timings of each lake."""
    lists, *lakes = sql_data.prepare(folder, "lists.parquet", "resent-10-no-deletes", "resent-10")
    scan = partial(ask_plain, LIKE_FOR_LIKE["heatmap by a scan"][1], lists=lists)
    ours = [partial(ask_lake, lake, HEATMAP) for lake in lakes]
    ours[0]()  # the imports, and the parsing of our SQL
    scans, *times = in_turns([scan, *ours * 3], 3)
    return [
        {"lake": lake.name} | compared(scans, np.median(times[number :: len(lakes)], axis=0), ("baseline", "seconds"))
        for number, lake in enumerate(lakes)
    ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (like_for_like, verification, uncompacted)}
    for name in sys.argv[2:] or parts:
        common.save(f"sql_{name}", parts[name](Path(sys.argv[1])))
