"""The requests' table over HTTP, against plain Python."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import routelake
from routelake.dashboard import queries
from routelake.dashboard.charts import Charts
from routelake.dashboard.live import LiveLake
from routelake.query import request_rows
from tests.dashboard import troubled
from tests.dashboard.serving import serve
from tests.dashboard.test_server import chart, records

RANDOM = np.random.default_rng(0)
REQUESTS = [
    {
        "request_id": f"r{number:02}",
        "step": number % 5,
        "group_id": f"g{number % 7}",
        "episode": f"it's {number % 3}",
        "domain": "ab"[number % 2],
        "reward": None if number % 11 == 0 else float(RANDOM.integers(-2, 3)) / 2,
        "experts": RANDOM.integers(-1 if number % 4 == 0 else 0, 6, RANDOM.integers(3, 12)).tolist(),
        "status": "open" if number % 9 == 1 else "conflict" if number == 30 else "complete",
    }
    for number in range(60)
]
for each in REQUESTS:
    each |= {"tokens": len(each["experts"]) + 1, "missing_tokens": each["experts"].count(-1)}
    each |= {"expert_tokens": each["experts"].count(2)}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    lake = routelake.Lake(tmp_path_factory.mktemp("requests"))
    with lake.create_run("r", routelake.ModelShape(1, 6, 1), buckets=1).writer(source="engine") as writer:
        for each in REQUESTS:
            tags = {"step": each["step"], "group": each["group_id"], "episode": each["episode"]}
            tags |= {"labels": {"domain": each["domain"]}, "final": each["status"] != "open"}
            for first in range(1 + (each["status"] == "conflict")):
                token_ids = range(first, first + each["tokens"])
                writer.append(each["request_id"], token_ids, np.reshape(each["experts"], (-1, 1, 1)), **tags)
            if each["reward"] is not None:
                writer.annotate(each["request_id"], reward=each["reward"])
    with serve(lake.url) as url:
        yield url


@pytest.mark.parametrize(
    ("filters", "keeps"),
    [
        ({"first_step": 1, "last_step": 2, "group_id": "g3"}, lambda r: r["step"] in (1, 2) and r["group_id"] == "g3"),
        (
            {"episode": "it's 1", "label": "domain", "value": "b"},
            lambda r: (r["episode"], r["domain"]) == ("it's 1", "b"),
        ),
        ({"min_reward": -0.5, "max_reward": 0}, lambda r: r["reward"] in (-0.5, 0)),
        ({"min_tokens": 5, "max_tokens": 6}, lambda r: r["tokens"] in (5, 6)),
        ({"min_missing": 1}, lambda r: r["missing_tokens"] > 0),
        ({"status": "open"}, lambda r: r["status"] == "open"),
        ({"status": "complete"}, lambda r: r["status"] == "complete"),
        ({"status": "conflict"}, lambda r: r["status"] == "conflict"),
        ({"all_conflicts": 1}, lambda r: r["status"] == "conflict"),
        ({"gap_step": 0}, lambda r: r["missing_tokens"] > 0 and r["step"] == 0),
        ({"source": "engine", "min_missing": 2}, lambda r: r["missing_tokens"] > 1),
        ({"layer": 0, "expert": 2, "first_step": 4}, lambda r: 2 in r["experts"] and r["step"] == 4),
        ({"layer": 0, "expert": 2, "last_step": 3}, lambda r: 2 in r["experts"] and r["step"] <= 3),
        ({"layer": 0, "expert": 2, "token_id": 1, "first_step": 1}, lambda r: r["experts"][1] == 2 and r["step"] > 0),
    ],
)
def test_a_filter_keeps_what_it_says_and_counts_it(url, filters, keeps):
    expected = [(each["request_id"], each["status"]) for each in REQUESTS if keeps(each)]
    found = records(url, "requests", run="r", sort="request_id", limit=7, **filters)
    assert [(row["request_id"], row["status"]) for row in found] == expected[:7] != []
    assert found[0]["matches"] == len(expected)


def test_a_filter_that_leaves_few_requests_does_not_work_out_the_whole_runs_segments(url, monkeypatch):
    sizes, spans = [], request_rows.spans
    monkeypatch.setattr(request_rows, "spans", lambda merged, rows: sizes.append(len(rows)) or spans(merged, rows))
    assert records(url, "requests", run="r", layer=0, expert=3, group_id="g1")
    assert not records(url, "requests", run="r", layer=0, expert=3, group_id="none")
    assert max(sizes) == sum(each["group_id"] == "g1" for each in REQUESTS)


def test_a_few_requests_alone_give_the_answer_of_the_whole_run(tmp_path):
    lake = routelake.Lake(shutil.copytree(Path(__file__).parents[1] / "lake" / "data" / "version-2", tmp_path / "lake"))
    troubled.agent(lake)
    charts, asked = Charts(LiveLake(lake)), 0
    for run in [*lake.runs(), "job@0"]:
        name, layer = (run, 2) if isinstance(run, str) else (run.name, run.shape.moe_layers[-1])
        whole = charts.answer(queries.build("requests", {"run": name, "sort": "-request_id", "limit": "4"}))
        for row in (dict(zip(whole.columns, row, strict=True)) for row in whole.rows):
            for more in ({"layer": str(layer), "expert": "0"}, {"gap_step": str(row["step"] or 0)}):
                query = queries.build("requests", {"run": name, "search": row["request_id"]} | more)
                found = charts.answer(query)
                assert found == charts.answer(replace(query, among=None))
                asked += bool(found.rows)
    assert asked > 8


@pytest.mark.parametrize("sort", ["-reward", "tokens", "-expert_tokens"])
def test_the_pages_hold_each_request_once_and_in_order(url, sort):
    column, sign = sort.lstrip("-"), -1 if sort.startswith("-") else 1
    use = {"layer": 0, "expert": 2} if column == "expert_tokens" else {}
    expected = [each for each in REQUESTS if each["expert_tokens"] or not use]
    expected.sort(key=lambda each: (each[column] is None, sign * (each[column] or 0)))
    pages = [records(url, "requests", run="r", sort=sort, limit=25, offset=offset, **use) for offset in (0, 25, 50)]
    found = [(row["request_id"], row[column]) for page in pages for row in page]
    assert found == [(each["request_id"], each[column]) for each in expected]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sort": "size"}, "sort must be request_id, step"),
        ({"sort": "expert_tokens"}, "choose a layer and an expert"),
        ({"min_reward": "nan"}, "min_reward must be a number"),
        ({"since": "yesterday"}, "since must be a time"),
        ({"limit": 5000}, "limit must be from 1 to 1,000"),
        ({"status": "done"}, "status must be complete, open or conflict"),
    ],
)
def test_a_bad_filter_is_explained(url, values, message):
    response = chart(url, "requests", run="r", **values)
    assert response.status_code == 400 and message in response.json()["error"]
