"""The seven views that every lake has. tests/lake/test_state_machine.py holds them to an oracle through overlaps."""

import numpy as np
import pytest

import routelake
from routelake import ModelShape
from tests.lake.common import ODD_TEXTS, SHAPE, put, rows, tokens

COLUMNS = {
    "runs": "run, model, num_layers, num_experts, top_k, requests, tokens",
    "requests": "run, request_id, step, group_id, labels, annotations, tokens, routed_tokens, finish_reason, status",
    "segments": "run, request_id, start, stop, step, policy_version, source, captured_at",
    "tokens": "run, request_id, step, position, token_id, phase, policy_version, logprob, valid",
    "routing": "run, request_id, step, position, token_id, phase, policy_version, layer, slot, expert",
    "expert_load": "run, step, policy_version, phase, cached, labels, source, captured_at, layer, expert, tokens",
    "layer_balance": "run, step, layer, max_vio, cv, entropy, dead_experts",
}


def test_an_empty_lake_and_an_empty_run_have_empty_views(lake_url):
    for runs in (0, 1):
        with routelake.connect(lake_url) as connection:
            for view, columns in COLUMNS.items():
                assert len(connection.sql(f"SELECT {columns} FROM {view}").fetchall()) == (
                    runs if view == "runs" else 0
                )
        routelake.Lake(lake_url).create_run("run", SHAPE)


def test_runs_of_different_shapes_share_the_views(lake_url):
    shapes = {
        "narrow": SHAPE,
        "twin": SHAPE,
        "full-byte": ModelShape(5, 256, 8, [3, 4]),
        "two-words": ModelShape(2, 128, 10),
        "wide": ModelShape(2, 512, 22),
    }
    expected = []
    for seed, (name, shape) in enumerate(shapes.items()):
        experts = put(routelake.Lake(lake_url).create_run(name, shape, model="m"), "a", 40, seed)
        expected += [
            (name, row, shape.moe_layers[at], slot, expert) for (row, at, slot), expert in np.ndenumerate(experts)
        ]
    with routelake.connect(lake_url) as connection:
        assert sorted(connection.sql("SELECT run, position, layer, slot, expert FROM routing").fetchall()) == sorted(
            expected
        )
        from_tokens = connection.sql("SELECT run, layer, expert, count(*) FROM routing GROUP BY ALL ORDER BY ALL")
        from_rollups = connection.sql(
            "SELECT run, layer, expert, tokens FROM expert_load WHERE tokens > 0 ORDER BY ALL"
        )
        assert from_rollups.fetchall() == from_tokens.fetchall()
        run = connection.sql(f"SELECT {COLUMNS['runs']} FROM runs WHERE run = 'full-byte'").fetchall()
        assert run == [("full-byte", "m", 5, 256, 8, 1, 40)]


def test_a_requests_facts_reach_the_views_and_only_rollup_labels_reach_the_load(tmp_path):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE, rollup_labels=["domain"])
    with run.writer(source="engine") as writer:
        options = {"prompt_tokens": 4, "cached_tokens": 3, "step": 7, "policy_version": "6", "finish_reason": "stop"}
        writer.append("a", tokens(10), rows(9), group="g", labels={"domain": "math", "id": "1"}, **options)
        writer.annotate("a", reward=0.5)
    cursor = routelake.connect(tmp_path).cursor()
    assert cursor.sql(f"SELECT {COLUMNS['requests']} FROM requests").fetchall() == [
        ("run", "a", 7, "g", {"domain": "math", "id": "1"}, {"reward": 0.5}, 10, 9, "stop", "complete")
    ]
    cells = "SELECT labels, source, policy_version, phase, cached, sum(tokens) // 6 FROM expert_load GROUP BY ALL"
    assert sorted(cursor.sql(cells).fetchall(), key=lambda cell: cell[-1]) == [
        ({"domain": "math"}, "engine", 6, *cell)
        for cell in [("prompt", False, 1), ("prompt", True, 3), ("response", False, 5)]
    ]
    assert cursor.sql("SELECT policy_text, now() - captured_at < INTERVAL 1 HOUR FROM segments").fetchall() == [
        ("6", True)
    ]


def test_layer_balance_counts_idle_experts(tmp_path):
    experts = put(routelake.Lake(tmp_path).create_run("run", ModelShape(3, 64, 2)), "a", 20, step=1)
    found = routelake.connect(tmp_path).sql(
        "SELECT max_vio, cv, entropy, dead_experts FROM layer_balance ORDER BY layer"
    )
    for layer, metrics in enumerate(found.fetchall()):
        load = np.bincount(experts[:, layer].ravel(), minlength=64)
        share = load[load > 0] / load.sum()
        expected = (
            load.max() / load.mean() - 1,
            load.std() / load.mean(),
            -(share * np.log(share)).sum(),
            (load == 0).sum(),
        )
        assert metrics == pytest.approx(expected)
    assert layer == 2


def test_users_text_never_steers_a_query_or_a_glob(tmp_path):
    lake = routelake.Lake(tmp_path / "it's [a] *lake?" / "run=x")
    for text in ODD_TEXTS:
        put(lake.create_run(text, SHAPE, partitioning="request", rollup_labels=[text]), text, labels={text: text})
    with routelake.connect(lake) as connection:
        expected = sorted((text, text) for text in ODD_TEXTS)
        assert sorted(connection.sql("SELECT DISTINCT run, request_id FROM routing").fetchall()) == expected
        assert sorted(connection.sql("SELECT DISTINCT run, labels[run] FROM expert_load").fetchall()) == expected


def test_a_connection_is_one_snapshot(tmp_path):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE)
    put(run, "a")
    connection = routelake.connect(tmp_path)
    put(run, "b", 20)
    run.delete(["a"])
    totals = "SELECT (SELECT count(*) FROM routing), (SELECT sum(tokens) FROM expert_load), (SELECT tokens FROM runs)"
    assert connection.execute(totals).fetchone() == (30, 30, 6)
    assert routelake.connect(tmp_path).execute(totals).fetchone() == (114, 114, 20)
