"""SQL in a long run: `python -m benchmarks.sql_scale FOLDER [PART ...]`. It writes its lakes there, about 150 MB.

- billion: the heatmap and the balance of a billion tokens, each from a new connection. The lake has a short request for
  each cell, and its rollups are then replaced by those of a million tokens a step, drawn from the Granite trace. The
  queries read nothing else. A process of its own does the asking, so that its peak memory is theirs.
- refresh: what the dashboard asks for a page after one more step has arrived, at 1,000 steps against 100.
"""

import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

import routelake
from benchmarks import common
from benchmarks.sql import BALANCE, HEATMAP, ask_lake, compared
from benchmarks.sql_data import RUN, written
from routelake.dashboard import queries
from routelake.dashboard.charts import Charts
from routelake.dashboard.live import LiveLake
from routelake.lake.format.rollup import Rollup
from routelake.lake.internal import manifest_of, snapshot_of, store_of
from routelake.lake.upkeep.passes import RunUpkeep, Settings
from routelake.lake.upkeep.retention import Retention
from routelake.query import results

REPEATS = 7
STEPS, TOKENS_PER_STEP, REQUESTS_PER_STEP = 1000, 1_000_000, 64
MAX_COLUMNS = 200  # as in the dashboard's timeline.js
# What each page asks for at a refresh.
PAGES = {
    "run": ("heatmap", "extent", "coverage", "balance", "reward", "ranks", "alerts", "labels"),
    "health": (
        *("alerts", "extent", "metric_names", "labels", "reward", "metric", "layer_mismatch", "balance"),
        *("layer_imbalance", "coverage_history", "writers", "upkeep"),
    ),
}


def write_steps(run: routelake.Run, steps: range, rollouts: list[dict]) -> None:
    """Sixteen rows of each rollout, across the end of its prompt, with a reward and the trainer's metrics."""
    with run.writer() as writer:
        for step in steps:
            for number, rollout in enumerate(rollouts):
                first = rollout["prompt_tokens"] - 8
                token_ids, experts = rollout["token_ids"][first : first + 17], rollout["experts"][first : first + 16]
                writer.append(
                    f"{step}/{number}", token_ids, experts, prompt_tokens=8, step=step, labels=rollout["labels"]
                )
                writer.annotate(f"{step}/{number}", reward=number % 2)
            writer.log(step, loss=1.0, **{f"routelake/router_mismatch/{layer}": 0.1 for layer in range(24)})
            writer.flush()


def create(path: Path) -> routelake.Run:
    return routelake.Lake(path).create_run(RUN, common.GRANITE, rollup_labels=["domain"], buckets=1)


def write_billion(path: Path) -> None:
    trace, random, run = common.trace(), np.random.default_rng(0), create(path)
    write_steps(run, range(STEPS), list({each["labels"]["domain"]: each for each in trace}.values()))
    run.compact()
    routelake.Lake(path).gc(grace=0)
    loads = np.array(
        [[np.bincount(ids.ravel(), minlength=32) for ids in each["experts"].swapaxes(0, 1)] for each in trace]
    )
    rows = np.mean([len(each["experts"]) for each in trace])
    snapshot = snapshot_of(run)
    for file in snapshot.state.checkpoint.head.rollups:
        cells = Rollup(snapshot.manifest).load(snapshot.store.get(file.key), file.key).cells
        draws = random.multinomial(int(TOKENS_PER_STEP / 8 / rows) + 1, [1 / len(trace)] * len(trace), len(cells))
        counts = dict(zip(cells, np.tensordot(draws, loads, 1), strict=True))
        snapshot.store.put(file.key, Rollup(snapshot.manifest).merge(counts).encode())


def timed(work) -> tuple[float, float]:
    began = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - began[0], time.process_time() - began[1]


def ask_alone(path: Path, query: str) -> dict:
    def ask() -> None:
        with routelake.connect(path) as connection:
            assert len(connection.sql(query).to_arrow_table())

    times = [timed(ask) for _ in range(REPEATS + 1)][1:]  # the first has the imports, and the parsing of our SQL
    seconds, cpu = zip(*times, strict=True)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return {
        "seconds": statistics.median(seconds),
        "lowest": min(seconds),
        "highest": max(seconds),
        "cpu": statistics.median(cpu),
        "peak_mb": peak,
    }


def billion(folder: Path) -> list[dict]:
    lake = written(folder / "billion", write_billion)
    [(tokens,)] = ask_lake(lake, f"SELECT sum(tokens) // 8 FROM expert_totals('{RUN}') WHERE layer = 0")
    assert tokens >= 10**9
    found = []
    for name, query in {"heatmap": HEATMAP, "balance": BALANCE}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append({"query": name, "tokens": tokens} | pool.submit(ask_alone, lake, query).result())
    return found


class Page:
    """A copy of a lake, with a dashboard's memory of it."""

    def __init__(self, source: Path, copy: Path, steps: int, tended: bool, charts: tuple[str, ...]) -> None:
        lake = routelake.Lake(shutil.copytree(source, copy, copy_function=os.link))
        self.run, self.step, self.tended, self.live = lake.run(RUN), steps, tended, LiveLake(lake)
        self.charts, self.asked = Charts(self.live), charts
        self.upkeep = RunUpkeep(store_of(self.run), manifest_of(self.run), Settings(Retention(), 3600, None))
        if tended:
            self.upkeep.tend()
        self.refresh()

    def refresh(self) -> None:
        self.live.look(0)
        values = {"run": RUN, "ranks": "8", "metric": "loss", "stride": str(-(-self.step // MAX_COLUMNS))}
        for name in self.asked:
            results.to_json(vars(self.charts.answer(queries.build(name, values))))

    def after_a_step(self, trace: list[dict]) -> tuple[float, float]:
        write_steps(self.run, range(self.step, self.step + 1), trace)
        self.step += 1
        if self.tended:
            self.upkeep.tend()
        taken = timed(self.refresh)
        assert len(self.charts.answer(queries.build("balance", {"run": RUN})).rows) == self.step
        return taken


def refresh(folder: Path) -> list[dict]:
    trace, found = common.trace()[:REQUESTS_PER_STEP], []
    lakes = {
        steps: written(
            folder / f"steps-{steps}", lambda path, steps=steps: write_steps(create(path), range(steps), trace)
        )
        for steps in (STEPS // 10, STEPS)
    }
    for (name, tended), page in product({"upkeep at each step": True, "never compacted": False}.items(), PAGES):
        with tempfile.TemporaryDirectory(dir=folder) as copies:
            pages = [Page(lake, Path(copies) / str(steps), steps, tended, PAGES[page]) for steps, lake in lakes.items()]
            times = np.array([[each.after_a_step(trace) for each in pages] for _ in range(REPEATS)])
        short, long = times.transpose(1, 2, 0)
        found.append({"lake": name, "page": page} | compared(long, short, ("at_1000", "at_100")))
    return found


if __name__ == "__main__":
    parts = {part.__name__: part for part in (billion, refresh)}
    for name in sys.argv[2:] or parts:
        common.save(f"sql_{name}", parts[name](Path(sys.argv[1])))
