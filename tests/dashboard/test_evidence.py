"""What the pages show of a troubled lake, over HTTP."""

import shlex

import httpx
import numpy as np

import routelake
from tests.dashboard import troubled
from tests.dashboard.serving import serve
from tests.dashboard.test_server import chart, get, records
from tests.query import granite


def rows(url, name, **values):
    return [list(row.values()) for row in records(url, name, **values)]


def test_a_request_has_its_gaps_with_reasons_its_versions_and_its_branches(troubled_url):
    def ask(name, request):
        return rows(troubled_url, name, run="agent", request=request)

    lost = [500, 510, "the engine lost them", "engine-1"]
    assert ask("request_gaps", "long") == [lost, [19_999, 20_099, "no segment with these rows has arrived", None]]
    assert ask("request_gaps", "retry-1") == [lost]
    assert ask("request_versions", "long") == [
        [0, 999, None, "weights-a"],
        [999, 19_999, 4, None],
        [20_099, troubled.LONG - 1, 5, None],
    ]
    assert [row[:2] for row in ask("request_conflict", "torn")] == [[30, 31]]
    for request, relatives in {
        "long": [["branch", "retry-1"], ["branch", "retry-2"]],
        "retry-2": [["parent", "long"], ["sibling", "retry-1"]],
        "torn": [],
    }.items():
        assert [row[:2] for row in rows(troubled_url, "request_branches", run="agent", relative=request)] == relatives


def test_an_abandoned_attempt_is_a_run_of_its_own_in_charts_and_in_the_sql_box(troubled_url):
    def loss(run):
        return [row[:2] for row in rows(troubled_url, "metric", run=run, metric="loss", first_step=5)]

    assert loss("job") == [[5, 0], *([step, 1] for step in range(6, 10))]
    assert loss("job@0") == [[step, 0] for step in range(5, 12)]
    assert records(troubled_url, "request", run="job@0", request="11/0")[0]["attempt"] == 0
    assert chart(troubled_url, "steps", run="job@1").status_code == 404
    shown = chart(troubled_url, "reward", run="job@0").json()
    with httpx.Client(trust_env=False, timeout=60) as client:
        assert client.post(f"{troubled_url}/api/sql", content=shown["query"]).json()["rows"] == shown["rows"]
        assert client.post(f"{troubled_url}/api/sql", content="SELECT count(*) FROM runs").json()["rows"] == [[4]]


def test_a_cell_of_several_steps_shows_the_worst_of_them(troubled_url):
    found = rows(troubled_url, "layer_imbalance", run="job", stride=3, first_step=6, last_step=8)
    assert [row[:3] for row in found] == [[6, 1, 0], [6, 2, 7]] and found[1][3] == 8
    assert rows(troubled_url, "layer_mismatch", run="job", stride=3, first_step=6, last_step=8)[1] == [6, 2, 0.5, 8]


def test_a_range_of_time_narrows_the_load_the_tiles_and_the_requests(troubled_url):
    within = {"run": "serving", "since": "2026-03-01T15:30Z", "until": "2026-03-01T17:30+01:00"}
    assert [row[0] for row in rows(troubled_url, "requests", **within)] == ["q4", "q3"]
    assert rows(troubled_url, "coverage", **within) == [[2, None, None, 400, 0]]
    assert [row[2] for row in rows(troubled_url, "heatmap", **within)][:8] == [225] + [25] * 7


def test_two_runs_lead_to_the_requests_and_tokens_that_differ_most(troubled_url):
    pair = {"run": "job", "other": "job-trainer"}
    assert [row[0] for row in rows(troubled_url, "differing_requests", **pair)] == ["9/2", "9/1"]
    tokens = [row[:3] for row in rows(troubled_url, "differing_tokens", **pair)]
    assert tokens == [["9/2", 40, 2], ["9/1", 20, 1], ["9/2", 30, 1]]
    assert [row[:2] for row in rows(troubled_url, "differing_tokens", **pair, only_layer=1)] == [["9/2", 40]]
    assert rows(troubled_url, "request_differences", **pair, request="9/2", start=0, stop=65) == [[30, 1], [40, 2]]


def test_the_what_if_is_judged_on_steps_held_out_and_its_command_agrees(granite_url, routelake_cli, tmp_path):
    values = {"run": "grpo", "ranks": 8, "slots": 40, "last_step": 2, "phase": "response"}
    found = records(granite_url, "placement", **values)
    held_out = granite.load(first_step=3, phase="response", cached=False)
    for row, load in zip(found, held_out, strict=True):
        slots = np.array(row["experts"])
        placed = (load / np.bincount(slots))[slots]
        for name, of_slots in {"before": load, "after": placed}.items():
            of_ranks = of_slots.reshape(8, -1).sum(axis=1)
            np.testing.assert_allclose(row[name], of_ranks.mean() / of_ranks.max())
    words = shlex.split(chart(granite_url, "placement", **values).json()["query"])
    assert f"{np.mean([row['after'] for row in found]):.3f}" in routelake_cli(*words[1:-1], tmp_path / "map.json").out
    assert "multiple of 8" in chart(granite_url, "placement", run="grpo", ranks=8, slots=33).json()["error"]


def test_a_requests_page_outlives_compaction_and_gc(tmp_path):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("r", troubled.SHAPE, buckets=1)
    for name in "ab":
        with run.writer() as writer:
            writer.append(name, range(5), troubled.even(4))
    with serve(tmp_path) as url:
        get(f"{url}/api/lake")
        run.compact()
        lake.gc(grace=0)
        assert [row[1] for row in rows(url, "request_tokens", run="r", request="a", start=0, stop=9)] == [*range(5)]
