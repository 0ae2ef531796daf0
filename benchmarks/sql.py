"""SQL over a lake against DuckDB over the same routing as nested lists: `python -m benchmarks.sql FOLDER`.

Every timing opens a new connection from the lake's path, so nothing of a lake is cached but by the operating system.
Each of our answers is checked against the baseline's.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

import routelake
from benchmarks import common, sql_data

REPEATS = 3

_METRICS = "max_vio, cv, entropy, dead_experts"
OURS = {
    "heatmap": "SELECT layer, expert, tokens FROM expert_totals('bench') WHERE tokens > 0 ORDER BY ALL",
    "balance": f"SELECT step, layer, {_METRICS} FROM layer_balance WHERE run = 'bench' ORDER BY step, layer",
    "one layer": "SELECT expert, count(*) FROM routing WHERE run = 'bench' AND layer = 12 GROUP BY ALL ORDER BY ALL",
}
# The fastest of four ways to flatten the lists.
_FLAT = "SELECT step, layer::UTINYINT AS layer, unnest(experts[layer + 1]) AS expert FROM lists, range(24) AS t(layer)"
BASELINE = {
    "heatmap": f"SELECT layer, expert, count(*) FROM ({_FLAT}) GROUP BY ALL ORDER BY ALL",
    "balance": f"""
        SELECT
            step, layer, max(n) / (sum(n) / 32) - 1, sqrt(32 * sum(n * n) / sum(n) ** 2 - 1),
            ln(sum(n)) - sum(n * ln(n)) / sum(n), 32 - count(*)
        FROM (SELECT step, layer, expert, count(*) AS n FROM ({_FLAT}) GROUP BY ALL)
        GROUP BY ALL ORDER BY step, layer""",
    "one layer": "SELECT expert, count(*) FROM (SELECT unnest(experts[13]) AS expert FROM lists) GROUP BY 1 ORDER BY 1",
}


def timed(ask: Callable[[], list], repeats: int) -> tuple[float, np.ndarray]:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        answer = ask()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), np.array(answer, float)


def ask_lake(path: Path, query: str) -> list:
    with routelake.connect(path) as connection:
        return connection.sql(query).fetchall()


def ask_baseline(path: Path, query: str) -> list:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.read_parquet(str(path)).create_view("lists")
        return connection.sql(query).fetchall()


def token_files_read(path: Path, query: str) -> set[str]:
    lake, keys = routelake.Lake(path), set()
    get = lake._store.get
    lake._store.get = lambda key, span=None: keys.add(key) or get(key, span)
    routelake.connect(lake).sql(query).fetchall()
    return {key for key in keys if key.startswith("tokens/")}


def measure(folder: Path, name: str) -> list[dict]:
    baseline, expected = timed(partial(ask_baseline, folder / "baseline.parquet", BASELINE[name]), 1)
    rows, times = [], {}
    for lake in ["compacted"] if name == "one layer" else ["compacted", "resent-1", "resent-10"]:
        times[lake], answer = timed(partial(ask_lake, folder / lake, OURS[name]), REPEATS)
        np.testing.assert_allclose(answer, expected)
        speedup = baseline / times[lake]
        rows.append({"query": name, "lake": lake, "seconds": times[lake], "baseline": baseline, "speedup": speedup})
    if name != "one layer":
        assert not token_files_read(folder / "tenfold", OURS[name])
        seconds, _ = timed(partial(ask_lake, folder / "tenfold", OURS[name]), REPEATS)
        rows.append({"query": name, "lake": "tenfold", "seconds": seconds, "over_1x": seconds / times["compacted"]})
    return rows


def measure_request(folder: Path) -> dict:
    path, condition = folder / "resent-10", "run = 'bench' AND request_id = 'step-100/request-50'"
    holding = {file for (file,) in ask_lake(path, f"SELECT file FROM segments WHERE {condition}")}
    [(num_files,)] = ask_lake(path, "SELECT count(DISTINCT file) FROM segments")
    read = token_files_read(path, f"FROM routing WHERE {condition}")
    assert read <= holding
    return {"query": "one request", "lake": path.name, "files": num_files, "holding": len(holding), "read": len(read)}


def main(folder: Path, names: list[str]) -> None:
    sql_data.prepare(folder)
    ask_lake(folder / "compacted", "FROM internal.runs")  # the imports, and the parsing of our SQL
    for name in names or OURS:
        rows = measure(folder, name) + ([measure_request(folder)] if name == "one layer" else [])
        common.save(f"sql_{name.replace(' ', '_')}", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
