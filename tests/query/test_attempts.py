"""A job that restarts, in SQL."""

import json
from collections import Counter

import duckdb
import numpy as np
import pytest

import routelake
from tests.lake.common import SHAPE, rows, tokens

STEPS = [range(6), range(4, 8), range(2, 4)]  # that each attempt writes
SEEN = [  # the attempt that answers for each step, as each attempt left the run
    dict.fromkeys(range(6), 0),
    dict.fromkeys(range(4), 0) | dict.fromkeys(range(4, 8), 1),
    {0: 0, 1: 0, 2: 2, 3: 2},
]


def experts(attempt, step):
    return rows(9, seed=10 * attempt + step)


@pytest.fixture(scope="module", params=["as written", "compacted"])
def lake(request, tmp_path_factory):
    """Each attempt uses the same request ids and tokens. A second run is never rewound."""
    lake = routelake.Lake(tmp_path_factory.mktemp("attempts"))
    run = lake.create_run("job", SHAPE, buckets=1)
    for attempt, steps in enumerate(STEPS):
        if attempt:
            run.rewind(steps[0])
        with run.writer() as writer:
            for step in steps:
                writer.append(f"q{step}", tokens(10), experts(attempt, step), step=step, episode=f"e{step // 2}")
                writer.annotate(f"q{step}", reward=attempt + step / 10)
                writer.log(step, kl=attempt + step / 100)
    if request.param == "compacted":
        run.compact()
    with lake.create_run("plain", SHAPE).writer() as writer:
        writer.append("p", tokens(10), rows(9), step=0)
    return lake


def assert_shows(connection, name, seen):
    def ask(query):
        return connection.execute(query, {"run": name}).fetchall()

    for view in ("requests", "segments", "tokens", "routing", "token_routing"):
        found = ask(f"SELECT DISTINCT step, attempt, parent, episode FROM {view} WHERE run = $run ORDER BY ALL")
        assert found == [(step, attempt, None, f"e{step // 2}") for step, attempt in seen.items()], view
    for view in ("steps", "expert_load", "layer_balance", "step_metrics"):
        assert ask(f"SELECT DISTINCT step, attempt FROM {view} WHERE run = $run ORDER BY ALL") == list(seen.items()), (
            view
        )
    joined = (
        "SELECT mean_reward, name, value FROM steps JOIN step_metrics USING (run, step) WHERE run = $run ORDER BY step"
    )
    assert ask(joined) == [(attempt + step / 10, "kl", attempt + step / 100) for step, attempt in seen.items()]
    load = Counter(
        (SHAPE.moe_layers[at], expert)
        for step, attempt in seen.items()
        for (_, at, _), expert in np.ndenumerate(experts(attempt, step))
    )
    for query in (
        "SELECT layer, expert, count(*) FROM routing WHERE run = $run GROUP BY ALL",
        "SELECT layer, expert, sum(tokens) FROM expert_load WHERE run = $run AND tokens > 0 GROUP BY ALL",
        "SELECT layer, expert, tokens FROM expert_totals($run) WHERE tokens > 0",
    ):
        assert {(layer, expert): count for layer, expert, count in ask(query)} == load


@pytest.mark.parametrize("attempt", [None, 0, 1, 2])
def test_a_connection_shows_the_run_as_an_attempt_left_it(lake, attempt):
    connection = routelake.connect(lake, attempt=attempt)
    shown = 2 if attempt is None else attempt
    assert_shows(connection, "job", SEEN[shown])
    runs = connection.sql("SELECT run, attempt, requests FROM runs").fetchall()
    assert runs == [("job", shown, len(SEEN[shown])), ("plain", 0, 1)]


def test_abandoned_attempts_lie_beside_the_run_in_one_connection(lake):
    connection = routelake.connect(lake, abandoned=True)
    assert connection.sql("SELECT run FROM runs").fetchall() == [("job",), ("job@0",), ("job@1",), ("plain",)]
    for name, seen in zip(("job@0", "job@1", "job"), SEEN, strict=True):
        assert_shows(connection, name, seen)
    same = dict(connection.sql("SELECT request_id, same_set FROM compare_requests('job', 'job@0')").fetchall())
    truth = [(np.sort(experts(0, step)) == np.sort(experts(2, step))).all(axis=2).mean() for step in (2, 3)]
    assert same == pytest.approx({"q0": 1, "q1": 1, "q2": truth[0], "q3": truth[1]})


def test_attempts_lists_what_each_wrote_and_what_is_left_of_it(lake):
    columns = "attempt, from_step, rewound_at NOTNULL, superseded_from, last_step, requests, superseded_requests"
    found = routelake.connect(lake).sql(f"SELECT {columns} FROM attempts WHERE run = 'job' ORDER BY attempt")
    assert found.fetchall() == [(0, None, False, 2, 5, 6, 4), (1, 4, True, 2, 7, 4, 4), (2, 2, True, None, 3, 2, 0)]


def test_an_attempt_that_is_not_there_is_refused(lake):
    with pytest.raises(routelake.NotFoundError, match="has attempt 3: the newest is 2"):
        routelake.connect(lake, attempt=3)
    with pytest.raises(routelake.InputError, match="attempt must be"):
        routelake.connect(lake, attempt=-1)
    with pytest.raises(duckdb.Error, match="abandoned=True"):
        routelake.connect(lake).sql("FROM expert_totals('job@0')")


def test_a_run_keeps_a_name_that_an_attempt_would_have(tmp_path, caplog):
    lake = routelake.Lake(tmp_path)
    lake.create_run("a", SHAPE).rewind(0)
    lake.create_run("a@0", SHAPE, model="its own")
    found = routelake.connect(lake, abandoned=True).sql("SELECT run, model FROM runs").fetchall()
    assert found == [("a", None), ("a@0", "its own")] and "attempt 0 of run 'a' is left out" in caplog.text


def test_the_commands_reach_earlier_attempts(lake, routelake_cli):
    def rows_of(*arguments):
        status, out, err = routelake_cli(arguments[0], lake.url, *arguments[1:], "--format", "json")
        assert status == 0, err
        return json.loads(out)

    assert rows_of("sql", "SELECT max(step) AS step FROM steps", "--attempt", 1) == [{"step": 7}]
    compared = rows_of("compare", "--run", "job", "--other", "job", "--other-attempt", 0)
    assert compared == rows_of("sql", "FROM compare_layers('job', 'job@0') ORDER BY ALL", "--abandoned")
    assert all(row["same_set"] < 1 for row in compared)
    assert "8, from 0 to 7" in routelake_cli("stats", lake.url, "--run", "job", "--attempt", 1).out
