import gc

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import routelake
from tests.lake.common import SHAPE, rows, tokens
from tests.query import granite

FILTERS = [
    {},
    {"first_step": 1, "last_step": 2},
    {"phase": "response"},
    {"labels": {"domain": "code"}},
    {"labels": {"domain": "code", "sample": "1"}},  # `sample` is not in the rollups
    {"cached": False},
    {"source": "engine-1"},
    {"policy_version": 1, "phase": "prompt", "cached": True},
]


def js_divergence(a, b):
    def entropy(p):
        return -(p * np.log(np.where(p > 0, p, 1))).sum(axis=-1)

    p, q = a / a.sum(axis=-1, keepdims=True), b / b.sum(axis=-1, keepdims=True)
    return entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2


def balance(load):
    mean, shares = load.mean(axis=-1), load / load.sum(axis=-1, keepdims=True)
    entropy = -(shares * np.log(np.where(load > 0, shares, 1))).sum(axis=-1)
    metrics = (load.max(axis=-1) - mean) / mean, load.std(axis=-1) / mean, entropy
    return np.stack([*metrics, (load == 0).sum(axis=-1), (load > 2 * mean[..., None]).sum(axis=-1)], -1).reshape(-1, 5)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_totals_count_every_expert_under_each_filter(numbers, filters):
    arguments = "".join(f", {name} := ${name}" for name in filters)
    found = numbers(f"SELECT tokens, ratio FROM expert_totals('grpo'{arguments}) ORDER BY layer, expert", **filters)
    load = granite.load(**filters)
    assert_array_equal(found[:, 0], load.ravel())
    assert_allclose(found[:, 1], (load / load.mean(axis=1, keepdims=True)).ravel())


def test_time_filters_split_the_load_at_a_moment(numbers):
    query = "SELECT count(*), sum(tokens) FROM expert_totals('grpo', since := $since, until := $until)"
    assert numbers(query, since="2000-01-01", until="2200-01-01").tolist() == [[24 * 32, granite.load().sum()]]
    assert numbers(query, since="2200-01-01", until=None)[0, 0] == 0
    assert numbers(query, since=None, until="2000-01-01")[0, 0] == 0


def test_balance_metrics_include_idle_experts(numbers):
    columns = "SELECT max_vio, cv, entropy, dead_experts, hot_experts"
    found = numbers(f"{columns} FROM layer_balance WHERE run = 'grpo' ORDER BY step, layer")
    assert_allclose(found, balance(granite.step_loads()))
    found = numbers(f"{columns} FROM balance('grpo', cached := true) ORDER BY step, layer")
    assert_allclose(found, balance(granite.step_loads(cached=True)))
    assert found[:, 3].any() and found[:, 4].any()


@pytest.mark.parametrize("ranks", [1, 4, 5, 32])
def test_contiguous_ranks_hold_runs_of_experts(numbers, ranks):
    held = np.stack([part.sum(axis=-1) for part in np.array_split(granite.step_loads(), ranks, axis=-1)], -1)
    found = numbers("SELECT tokens FROM rank_load('grpo', $ranks) ORDER BY step, layer, rank", ranks=ranks)
    assert_allclose(found.ravel(), held.ravel())
    found = numbers("SELECT balancedness FROM balancedness('grpo', $ranks) ORDER BY step, layer", ranks=ranks)
    assert_allclose(found.ravel(), (held.mean(axis=-1) / held.max(axis=-1)).ravel())


@pytest.mark.parametrize("num_rows", [1, 24])
def test_replicas_share_an_experts_load_evenly(numbers, num_rows):
    random = np.random.default_rng(0)
    placement = [random.permutation([*range(32), *random.integers(0, 32, 8)]) for _ in range(num_rows)]
    load, expected = granite.step_loads(phase="response"), np.zeros((granite.STEPS, 24, 4))
    for layer in range(24):
        row = placement[layer % num_rows]
        for physical, expert in enumerate(row):
            expected[:, layer, physical // 10] += load[:, layer, expert] / (row == expert).sum()
    query = "SELECT tokens FROM rank_load('grpo', 4, $map, phase := 'response') ORDER BY step, layer, rank"
    assert_allclose(numbers(query, map=np.array(placement).tolist()).ravel(), expected.ravel())


def test_a_map_may_have_rows_for_dense_layers_or_not(tmp_path):
    run = routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(3, 4, 2, moe_layers=[1, 2]))
    with run.writer() as writer:
        writer.append("a", [1, 2], [[[0, 1], [0, 1]]])
    together, apart = [0, 1, 2, 3], [0, 2, 1, 3]
    for placement in ([together, apart], [[0, 0, 0, 0], together, apart]):
        query = "SELECT layer, balancedness FROM balancedness('r', 2, $map) ORDER BY layer"
        assert routelake.connect(tmp_path).execute(query, {"map": placement}).fetchall() == [(1, 0.5), (2, 1.0)]


def test_drift_is_the_jensen_shannon_divergence(numbers):
    load = granite.step_loads()
    found = numbers(
        "SELECT step - previous_step, js_divergence FROM layer_drift WHERE run = 'grpo' ORDER BY step, layer"
    )
    assert (found[:, 0] == 1).all()
    assert_allclose(found[:, 1], js_divergence(load[1:], load[:-1]).ravel())
    found = numbers("SELECT js_divergence FROM drift('grpo', 'grpo', step_a := 0, step_b := 3) ORDER BY layer")
    assert_allclose(found.ravel(), js_divergence(load[0], load[3]))
    found = numbers("SELECT js_divergence FROM drift('grpo', 'trainer', cached := true) ORDER BY layer")
    expected = js_divergence(granite.load(cached=True), granite.load(granite.trainer_rollouts(), cached=True))
    assert_allclose(found.ravel(), expected)


@pytest.mark.parametrize("label", ["domain", "sample"])
def test_specialization_is_the_share_of_a_labels_tokens(numbers, label):
    values = sorted({rollout.labels[label] for rollout in granite.rollouts()})
    share = np.stack([granite.routed_to(granite.rows(labels={label: value})).mean(axis=0) for value in values])
    query = "SELECT share, lift FROM label_specialization('grpo', $label) ORDER BY value, layer, expert"
    found = numbers(query, label=label)
    assert_allclose(found[:, 0], share.ravel())
    with np.errstate(invalid="ignore"):
        assert_allclose(found[:, 1], (share / granite.routed_to(granite.rows()).mean(axis=0)).ravel())


def test_steps_sum_up_requests_coverage_and_reward(numbers):
    expected = []
    for step in range(granite.STEPS):
        held = [rollout for rollout in granite.rollouts() if rollout.step == step]
        valid = np.concatenate([rollout.valid for rollout in held])
        reward = np.mean([rollout.reward for rollout in held if rollout.reward is not None])
        expected.append([step, len(held), len(valid) + len(held), valid.sum(), (~valid).sum(), valid.mean(), reward])
    assert_allclose(
        numbers("SELECT * EXCLUDE (run, captured_at, attempt) FROM steps WHERE run = 'grpo' ORDER BY step"), expected
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("expert_totals('gpro')", "there is no run 'gpro'"),
        ("balance(NULL)", "there is no run None"),
        ("drift('grpo', 'other')", "there is no run 'other'"),
        ("compare_layers('grpo', 'other')", "there is no run 'other'"),
        ("balance('grpo', phase := 'decode')", "phase must be 'prompt' or 'response'"),
        ("coactivation('grpo', layer := 24)", "layer 24 has no routing"),
        ("rank_load('grpo', 0)", "ranks must be at least 1"),
        ("rank_load('grpo', 33)", "ranks must be at most 32"),
        ("rank_load('grpo', 3, [range(32)])", "do not divide among 3 ranks"),
        ("rank_load('grpo', 1, [range(31)])", "see expert 31 in layer 0"),
        ("rank_load('grpo', 1, [range(32), range(32)])", "has 2 rows"),
    ],
)
def test_a_wrong_argument_is_named_and_never_an_empty_answer(granite_sql, call, message):
    with pytest.raises(duckdb.Error, match=message):
        granite_sql.execute(f"FROM {call}").fetchall()


def test_names_and_labels_stay_text(tmp_path):
    names = ["NULL", "none", "__HIVE_DEFAULT_PARTITION__", "a/b=c%41*'; --", "007", "7", "ルート"]
    for count, name in enumerate(names, 1):
        with (
            routelake.Lake(tmp_path).create_run(name, routelake.ModelShape(1, 2, 1), rollup_labels=[name]).writer() as w
        ):
            w.append(name, [1] * (count + 1), np.zeros((count, 1, 1), int), labels={name: name})
    connection = routelake.connect(tmp_path)
    for count, name in enumerate(names, 1):
        query = "SELECT tokens FROM expert_totals($name, labels := map([$name], [$name])) ORDER BY expert"
        assert connection.execute(query, {"name": name}).fetchall() == [(count,), (0,)]
        assert connection.execute("SELECT run, request_id FROM requests WHERE run = ?", [name]).fetchall() == [
            (name, name)
        ]


def test_a_cursor_outlives_its_connection(granite_lake):
    cursor = routelake.connect(granite_lake).cursor()
    gc.collect()
    assert cursor.sql("SELECT sum(tokens) FROM expert_totals('grpo')").fetchall() == [(granite.load().sum(),)]


def test_entropy_takes_loads_that_are_not_whole_numbers(numbers):
    shares = granite.load()[1] / granite.load()[1].sum()
    query = "SELECT load_entropy(tokens), load_entropy(ratio) FROM expert_totals('grpo') WHERE layer = 1"
    assert_allclose(numbers(query), [[-(shares * np.log(np.where(shares > 0, shares, 1))).sum()] * 2])


@pytest.mark.parametrize("cells_at_once", [1, 3, 1000])
def test_many_small_rollups_and_one_large_give_each_step_its_own_load(tmp_path, monkeypatch, cells_at_once):
    monkeypatch.setattr("routelake.query.rollup_shares._DECODED_AT_ONCE", cells_at_once * 3 * 8)
    run = routelake.Lake(tmp_path).create_run("r", SHAPE, buckets=1)
    load = np.zeros((7, 3, 8), int)
    with run.writer() as writer:
        for number in range(40):
            experts = rows(30, seed=number)
            writer.append(f"q{number}", tokens(31), experts, step=number % 7, prompt_tokens=number % 9)
            writer.flush()
            load[number % 7] += (experts[..., None] == np.arange(8)).sum(axis=(0, 2)) * (number != 11)
    run.delete(["q11"])
    for _ in ("in commits", "compacted"):
        found = routelake.connect(tmp_path).sql("FROM layer_balance ORDER BY step, layer").fetchall()
        assert_allclose([row[3:8] for row in found], balance(load))
        run.compact()


def test_an_hour_begins_at_the_same_time_in_a_scan_and_in_the_rollups(granite_sql):
    with granite_sql.cursor() as cursor:
        cursor.execute("SET TimeZone = 'Asia/Kolkata'")
        query = "SELECT DISTINCT epoch(began_at) % 3600 FROM internal.balance_per('grpo', 'hour', labels := {})"
        for labels in ({"domain": "code"}, {"sample": "1"}):
            assert cursor.sql(query.format(labels)).fetchall() == [(0,)]
