"""The dashboard's speed: `python -m benchmarks.dashboard FOLDER [PART ...]`. It writes its lakes there.

- browser: headless Chromium on the lakes of sql_data.py. Each round has a new server, which has read nothing yet, and a
  browser context with an empty cache. Times are taken in the page, up to the frame after the drawing.
- requests: pages of a million requests, over HTTP. The run is one real commit and its token file, repeated under new
  ids. One request in a hundred has two turns, and one in a thousand a conflict.

No question is asked twice, so no answer comes from the server's memory.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import routelake
from benchmarks import common, sql_data
from routelake.lake.format import commit, parquet
from routelake.lake.format.keys import partition_of
from routelake.lake.internal import snapshot_of
from tests.dashboard.serving import chromium, serve

ROUNDS = 3
FILTERS = [
    {"phase": "response"},
    {"phase": None, "label": "domain", "value": "code"},
    {"value": None, "first_step": 50},
]
PER_STEP, STEPS = 1000, 1000
PAGES = {
    "the first": {},
    "the last": {"offset": 999_900},
    "the middle, by reward": {"sort": "-reward", "offset": 500_000},
    "the last, by id": {"sort": "request_id", "offset": 999_900},
    "a label and a reward, by length": {"label": "domain", "value": "d1", "min_reward": 0.5, "sort": "-tokens"},
    "a status": {"status": "complete", "offset": 500_000},
    "a part of an id": {"search": "77/rollout-1"},
    "the conflicts": {"status": "conflict"},
    "those with gaps in a step": {"gap_step": 500},
    "the use of an expert in a step": {"layer": 0, "expert": 1, "first_step": 500, "last_step": 500},
}
AFTER_A_COMMIT = ["the first", "the conflicts", "the use of an expert in a step"]
SCANS = {
    "the use of an expert in the whole run": {"layer": 0, "expert": 1, "sort": "-expert_tokens"},
    "a search of all requests for conflicts": {"all_conflicts": 1},
}

# Resolves to the page's clock once the cards that the selector finds are drawn.
_WAIT = """window.drawn = (selector) => new Promise((resolve) => {
  const check = () => {
    const cards = [...document.querySelectorAll(selector)].filter((card) => card.offsetParent);
    const done = (card) => card.dataset.state !== "loading" && !card.hasAttribute("aria-busy");
    requestAnimationFrame(cards.length && cards.every(done) ? () => resolve(performance.now()) : check);
  };
  check();
});
window.firstChart = drawn("[data-chart=heatmap]");"""
_CHANGE = """async (values) => {
  const { change } = await import("./static/state.js");
  const began = performance.now();
  change(values);
  const heatmap = await drawn("[data-chart=heatmap]");
  return [heatmap - began, (await drawn(".card")) - began];
}"""


@contextmanager
def dashboard(lake: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "routelake", "dashboard", str(lake), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            urlopen(url).close()
            yield url
        finally:
            process.terminate()


def browser(folder: Path) -> None:
    sql_data.prepare(folder, "compacted", "resent-10")
    times = defaultdict(list)
    with chromium() as launched:
        for lake, rounds in {"compacted": ROUNDS, "resent-10": 1}.items():
            for _ in range(rounds):
                with (
                    launched.new_page(viewport={"width": 1440, "height": 900}) as page,
                    dashboard(folder / lake) as url,
                ):
                    page.add_init_script(_WAIT)
                    page.goto(f"{url}?page=run&run={sql_data.RUN}")
                    times[lake, "first chart"].append(page.evaluate("firstChart"))
                    page.evaluate("drawn('.card')")
                    for values in FILTERS:
                        heatmap, everything = page.evaluate(_CHANGE, values)
                        times[lake, "filter change, heatmap"].append(heatmap)
                        times[lake, "filter change, every chart"].append(everything)
                    assert page.locator(".card[data-state=error]").count() == 0
    rows = [
        {
            "lake": lake,
            "what": what,
            "seconds": statistics.median(each) / 1000,
            "worst": max(each) / 1000,
            "n": len(each),
        }
        for (lake, what), each in times.items()
    ]
    common.save("dashboard", rows)


def write_million(path: Path) -> None:
    run = routelake.Lake(path).create_run(sql_data.RUN, routelake.ModelShape(1, 8, 1), buckets=1)
    random = np.random.default_rng(0)
    with run.writer(batch_age=3600) as writer:
        for number, length in enumerate(random.integers(2, 40, PER_STEP).tolist()):
            tags = {"step": 0, "group": number // 8, "labels": {"domain": f"d{number % 4}"}}
            experts = random.integers(8, size=(length, 1, 1))
            experts[0] = -1 if number % 100 == 1 else experts[0]
            if number % 100 == 0:
                writer.append(f"rollout-{number}", [0, 1 if number else 99], experts[:1], **tags)
                writer.append(f"rollout-{number}", range(length + 1), experts[1:], start=1, **tags)
            else:
                writer.append(f"rollout-{number}", range(length + 1), experts, **tags)
            writer.annotate(f"rollout-{number}", reward=random.random())
        writer.flush()
        snapshot = snapshot_of(run)
    [first], keys = snapshot.state.commits, snapshot.manifest.keys
    copier = keys.next_writer([first.writer])
    [file] = first.entries["file"].drop_null().unique().to_pylist()
    for step in range(1, STEPS):
        copy = keys.token_file(partition_of(file), keys.writers_stem(copier, step - 1))
        snapshot.store.put(copy, snapshot.store.get(file))
        entries, size = first.entries, len(first.entries)
        ids = pc.binary_join_element_wise(str(step), entries["request_id"], "/")
        changed = {"request_id": ids, "step": pc.add(entries["step"], step), "writer": pa.array([copier] * size)}
        changed |= {"sequence": pa.array([step - 1] * size), "file": pc.replace_substring(entries["file"], file, copy)}
        for name, values in changed.items():
            entries = commit.with_column(entries, name, values)
        snapshot.store.put(keys.commit(copier, step - 1), parquet.encode(commit.SCHEMA, [entries]))
    snapshot.store.put(keys.marker(copier, STEPS - 2), b"")


def requests(folder: Path) -> None:
    times = defaultdict(list)

    def ask(what: str, chart: str = "requests", **values: object) -> dict:
        began = time.perf_counter(), time.process_time()
        with urlopen(f"{url}/api/charts/{chart}?{urlencode({'run': sql_data.RUN} | values)}") as response:
            answer = json.load(response)
        times[what].append((time.perf_counter() - began[0], time.process_time() - began[1]))
        return dict(zip(answer["columns"], answer["rows"][0], strict=True))

    with tempfile.TemporaryDirectory(dir=folder) as copy:
        lake = shutil.copytree(sql_data.written(folder / "million", write_million), Path(copy) / "lake")
        with serve(lake) as url, routelake.Lake(lake).run(sql_data.RUN).writer() as writer:
            assert ask("a new server's first", limit=1)["matches"] == PER_STEP * STEPS
            ask("then its alerts", "alerts")  # which the server has begun by itself, and which would slow the rest
            for number in range(ROUNDS):
                for what, values in PAGES.items():
                    ask(what, limit=50 + number, **values)
                ask("one request's tokens", "request_tokens", request=f"500/rollout-{number}", start=0, stop=99)
                for what in AFTER_A_COMMIT:
                    writer.append(newest := f"{what} {number}", [0, 1], [[[0]]], step=STEPS)
                    writer.flush()
                    time.sleep(1)  # the server looks for commits once a second
                    urlopen(f"{url}/api/lake").close()
                    found = ask(f"{what}, after a commit", limit=50, **PAGES[what])
                    assert PAGES[what] or found["request_id"] == newest
            for what, values in SCANS.items():
                ask(what, **values)
    rows = []
    for what, each in times.items():
        seconds, cpu = zip(*each, strict=True)
        rows.append(
            {"page": what, "seconds": statistics.median(seconds), "worst": max(seconds), "cpu": statistics.median(cpu)}
        )
    common.save("dashboard_requests", rows)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    parts = {part.__name__: part for part in (browser, requests)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
