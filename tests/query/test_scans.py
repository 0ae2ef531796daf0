from collections import Counter
from dataclasses import replace

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import routelake
from routelake.query.connection import connect_snapshots
from tests.query import granite


def test_token_routing_lists_the_experts_in_slot_order(granite_sql):
    rollout = granite.rollouts()[4]
    query = "SELECT experts FROM token_routing WHERE run = 'grpo' AND request_id = ? ORDER BY position, layer"
    found = [experts for (experts,) in granite_sql.execute(query, [rollout.request_id]).fetchall()]
    assert_array_equal(found, rollout.experts[rollout.valid].reshape(-1, 8))


def test_wide_ids_and_dense_layers_keep_their_numbers(tmp_path):
    experts = np.random.default_rng(0).random((5, 2, 512)).argsort()[:, :, :10]
    experts[0, 0] = range(502, 512)
    run = routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(4, 512, 10, moe_layers=[1, 3]))
    with run.writer() as writer:
        writer.append("a", range(6), experts)
    found = (
        routelake.connect(tmp_path).sql("SELECT layer, experts FROM token_routing ORDER BY position, layer").fetchall()
    )
    assert found == list(zip([1, 3] * 5, experts.reshape(-1, 10).tolist(), strict=True))


def test_coactivation_is_the_share_of_an_experts_tokens(numbers):
    flags = granite.routed_to(granite.rows(phase="response")[:, 7]).astype(int)
    both = flags.T @ flags
    pairs = [(i, j, both[i, j], both[i, j] / both[i, i]) for i, j in np.argwhere(both) if i != j]
    query = (
        "SELECT expert, other, tokens, share FROM coactivation('grpo', layer := 7, phase := 'response') ORDER BY ALL"
    )
    assert_allclose(numbers(query), pairs)


def test_vocabulary_specialization_is_the_share_of_a_token_ids_tokens(numbers):
    ids = np.concatenate([rollout.token_ids[:-1][rollout.valid] for rollout in granite.rollouts()]).tolist()
    counts = Counter((token, expert) for token, row in zip(ids, granite.rows()[:, 3], strict=True) for expert in row)
    seen = Counter(ids)
    expected = [(*key, count, seen[key[0]], count / seen[key[0]]) for key, count in sorted(counts.items())]
    assert_allclose(
        numbers("SELECT * EXCLUDE (layer) FROM vocabulary_specialization('grpo', layer := 3) ORDER BY ALL"), expected
    )


def test_repeat_rate_skips_pairs_across_requests_and_missing_rows(numbers):
    kept = [(rollout.experts, rollout.valid[1:] & rollout.valid[:-1]) for rollout in granite.rollouts()]
    before = np.concatenate([experts[:-1][both] for experts, both in kept])
    after = np.concatenate([experts[1:][both] for experts, both in kept])
    found = numbers("SELECT pairs, same_top, any_shared FROM repeat_rate('grpo') ORDER BY layer")
    assert (found[:, 0] == len(before)).all()
    assert_allclose(found[:, 1], (before[..., 0] == after[..., 0]).mean(axis=0))
    assert_allclose(found[:, 2], (granite.routed_to(before) & granite.routed_to(after)).any(axis=-1).mean(axis=0))


def test_a_run_with_unranked_slots_has_no_top_expert(granite_sql):
    [(same_top, any_shared)] = granite_sql.sql(
        "SELECT same_top, any_shared FROM repeat_rate('trainer', layer := 0)"
    ).fetchall()
    assert same_top is None and any_shared > 0


def test_reward_contrast_leaves_out_requests_without_a_reward(numbers):
    sides = [[rollout for rollout in granite.rollouts() if rollout.reward == reward] for reward in (1, 0)]
    good, bad = (granite.routed_to(granite.rows(side, phase="response")).mean(axis=0).ravel() for side in sides)
    query = "SELECT * EXCLUDE (layer, expert) FROM reward_contrast('grpo', phase := 'response') ORDER BY layer, expert"
    assert_allclose(numbers(query), np.stack([good, bad, good - bad], 1), atol=1e-12)


@pytest.mark.parametrize(("macro", "key"), [("layers", "layer"), ("positions", "position"), ("requests", "request_id")])
def test_runs_are_compared_as_sets(granite_sql, macro, key):
    shared = {}
    for a, b in zip(granite.rollouts(), granite.trainer_rollouts(), strict=False):
        common = (granite.routed_to(a.experts) & granite.routed_to(b.experts)).sum(axis=-1)
        for position in np.flatnonzero(a.mask(first_step=1, phase="response")):
            for layer in range(24):
                group = {"layer": layer, "position": position, "request_id": a.request_id}[key]
                shared.setdefault(group, []).append(common[position, layer])
    expected = [(len(each), 0, np.mean(np.equal(each, 8)), np.mean(each) / 8) for _, each in sorted(shared.items())]
    query = f"FROM compare_{macro}('grpo', 'trainer', first_step := 1, phase := 'response') ORDER BY {key}"
    found = granite_sql.sql(query).fetchall()
    assert [row[0] for row in found] == sorted(shared)
    assert_allclose([row[1:] for row in found], expected)


def test_nothing_is_compared_after_the_tokens_differ(tmp_path):
    lake, rollout = routelake.Lake(tmp_path), granite.rollouts()[0]
    token_ids = rollout.token_ids.copy()
    token_ids[40] += 1
    for name, each in {"a": rollout, "b": replace(rollout, token_ids=token_ids)}.items():
        with lake.create_run(name, granite.SHAPE).writer() as writer:
            granite.append(writer, each)
    lake.create_run("other", routelake.ModelShape(24, 64, 8))
    connection = routelake.connect(lake)
    assert connection.sql("FROM compare_layers('a', 'b', layer := 5)").fetchall() == [(5, 40, granite.ROWS - 40, 1, 1)]
    with pytest.raises(duckdb.Error, match="cannot be compared"):
        connection.sql("FROM compare_layers('a', 'other')").fetchall()


@pytest.mark.parametrize(
    ("counts", "finish", "whole"),
    [
        ("coactivation_counts('grpo', {})", "coactivation_from", "coactivation('grpo', layer := 2)"),
        (
            "compare_counts('layer', 'grpo', 'trainer', {})",
            "compare_from",
            "compare_layers('grpo', 'trainer', layer := 2)",
        ),
    ],
)
def test_counts_of_parts_add_up_to_the_whole(granite_lake, counts, finish, whole):
    connection = connect_snapshots([run._snapshot() for run in routelake.Lake(granite_lake).runs()])
    halves = (f"FROM internal.{counts.format(f'layer := 2, {half}')}" for half in ("last_step := 1", "first_step := 2"))
    connection.execute(f"CREATE TABLE parts AS {' UNION ALL '.join(halves)}")
    assert_allclose(
        connection.sql(f"FROM internal.{finish}('parts') ORDER BY ALL").fetchall(),
        connection.sql(f"FROM {whole} ORDER BY ALL").fetchall(),
    )
