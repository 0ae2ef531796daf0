"""Tables that follow a run give what new ones give, and cost what is new."""

import numpy as np
import pytest

import routelake
from routelake.lake.internal import snapshot_of
from routelake.query.connection import connect_tables
from routelake.query.file_cache import FileCache
from routelake.query.tables import RunTables
from tests.lake.common import SHAPE, rows, tokens

QUERIES = [
    "FROM runs",
    "FROM steps",
    "FROM requests",
    "FROM layer_balance",
    "FROM alerts",
    "FROM step_metrics",
    "SELECT step, layer, expert, sum(tokens) FROM expert_load GROUP BY ALL",
    "FROM expert_totals('r', labels := {'kind': '1'})",
    "FROM internal.load_labels",
]
TALLIES = """SELECT step, phase, sum(requests), sum(tokens), coalesce(sum(routed), 0), sum(rewards), sum(reward)
    FROM internal.tallies WHERE labels['kind'] = '1' GROUP BY ALL"""


def answers(connection, queries=QUERIES):
    return [sorted(connection.sql(query).fetchall(), key=repr) for query in queries]


def change(run, random, step):
    choice, name = random.integers(8), f"q{random.integers(12)}"
    if choice == 0:
        run.delete(prefix=name)
    elif choice == 1:
        with run.upkeep(keep_steps=6):
            pass
    elif choice == 2 and step % 2:
        run.rewind(max(step - 3, 0))
    with run.writer() as writer:
        writer.log(step // 2, **{str(random.integers(2)): step})
        for name in (f"q{number + 100 * step * (choice > 4)}" for number in random.integers(12, size=3)):
            length, start = int(random.integers(6, 20)), int(random.choice([0, 0, 4]))
            ids = tokens(20)[:length] + (random.random() < 0.1)
            options = {"step": None if name == "q0" else step, "labels": {"kind": name[-1]}, "prompt_tokens": 5}
            writer.append(name, ids, rows(length - 1 - start, seed=step), start=start, **options)
        writer.annotate(f"q{random.integers(12)}", reward=step / 4)


@pytest.mark.parametrize("seed", [1])
def test_following_a_run_gives_what_a_new_connection_gives(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("routelake.query.carried._CHUNK_ROWS", 8)
    run, random = routelake.Lake(tmp_path).create_run("r", SHAPE, rollup_labels=["kind"]), np.random.default_rng(seed)
    tables = RunTables(snapshot_of(run), 0, FileCache())
    for step in range(12):
        change(run, random, step)
        earlier, tables = tables, tables.followed_by(snapshot_of(run), step + 1)
        with connect_tables([tables]) as followed, routelake.connect(tmp_path) as fresh:
            assert answers(followed) == answers(fresh)
            assert answers(followed, [TALLIES]) == answers(fresh, [TALLIES.replace("tallies", "request_tallies")])
    late = earlier.followed_by(earlier.snapshot, 99)  # a page may still ask of an earlier snapshot
    assert answers(connect_tables([late])) == answers(connect_tables([RunTables(earlier.snapshot, 0, FileCache())]))


@pytest.mark.parametrize("compacted", [False, True])
def test_a_refresh_reads_only_the_new_rollup_and_merges_only_the_new_requests(tmp_path, monkeypatch, compacted):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("r", SHAPE, rollup_labels=["kind"])
    with run.writer() as writer:
        for step in range(5):
            writer.append(f"q{step}", tokens(10), rows(9), step=step)
            writer.flush()
        if compacted:
            run.compact()
        answers(connect_tables([tables := RunTables(snapshot_of(run), 0, FileCache())]))
        writer.append("new", tokens(10), rows(9), step=5)
    later, keys, get = tables.followed_by(snapshot_of(run), 1), [], lake._store.get
    monkeypatch.setattr(lake._store, "get", lambda key, *span: keys.append(key) or get(key, *span))
    assert len(answers(connect_tables([later]))[1]) == 6
    assert len([key for key in keys if key.startswith(("expert_load/", "tokens/"))]) == 1
    assert "merged" not in vars(later.snapshot) and "everything" not in vars(later.snapshot.state)


@pytest.mark.parametrize("rewarded", [False, True])
def test_a_child_gains_the_load_of_a_parent_that_comes_later(tmp_path, rewarded):
    run = routelake.Lake(tmp_path).create_run("r", SHAPE)
    with run.writer() as writer:
        writer.append("child", tokens(10), rows(5), start=4, parent="parent", step=0)
    routed = f"SELECT sum(tokens) // {SHAPE.top_k} FROM expert_totals('r') WHERE layer = {SHAPE.moe_layers[0]}"
    assert answers(connect_tables([tables := RunTables(snapshot_of(run), 0, FileCache())]), [routed]) == [[(5,)]]
    with run.writer() as writer:
        writer.append("parent", tokens(10)[:7], rows(6), step=0)
        if rewarded:
            writer.annotate("child", reward=1)
    assert answers(connect_tables([tables.followed_by(snapshot_of(run), 1)]), [routed]) == [[(5 + 4 + 6,)]]


def test_the_balance_of_an_hour_follows_the_steps_that_are_asked_for(tmp_path):
    run = routelake.Lake(tmp_path).create_run("r", SHAPE)
    with run.writer() as writer:
        for step in range(2):
            writer.append(f"q{step}", tokens(10 + step), rows(9 + step), step=step)
    picks = "SELECT picks FROM internal.balance_per('r', 'hour', first_step := {0}, last_step := {0}) WHERE layer = 0"
    assert answers(routelake.connect(tmp_path), map(picks.format, range(2))) == [[(9 * 2,)], [(10 * 2,)]]
