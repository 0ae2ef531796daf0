from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import routelake
from tests.query import granite


def alerts(tmp_path, harm, num_steps=4, with_steps=True, before_step=lambda step: None):
    """Each step has the same 16 rollouts, which `harm(step, experts)` may change in place."""
    with routelake.Lake(tmp_path).create_run("r", granite.SHAPE, buckets=1).writer() as writer:
        for step in range(num_steps):
            before_step(step)
            for rollout in granite.rollouts()[1::2]:
                experts = rollout.experts.copy()
                harm(step, experts)
                writer.append(
                    f"{step}/{rollout.request_id}", rollout.token_ids, experts, step=step if with_steps else None
                )
            writer.flush()
    return (
        routelake.connect(tmp_path).sql("SELECT kind, step, layer, expert, value FROM alerts ORDER BY ALL").fetchall()
    )


def silence(experts, layer, expert):
    """Send an expert's tokens to the lowest expert that each does not use."""
    unused = (~granite.routed_to(experts[:, layer])).argmax(axis=1)
    experts[:, layer] = np.where(experts[:, layer] == expert, unused[:, None], experts[:, layer])


def test_real_routing_raises_only_its_missing_rows(granite_sql):
    found = granite_sql.sql("SELECT kind, step, value, message FROM alerts WHERE run = 'grpo'").fetchall()
    assert found == [("missing_routing", 2, 5, "5 tokens (0.42%) have no routing")]


def test_an_expert_that_stops_is_dead_since_that_step(tmp_path):
    per_step = granite.load(granite.rollouts()[1::2])[9, 20]
    found = alerts(tmp_path, lambda step, experts: step >= 2 and silence(experts, 9, 20))
    assert found == [("dead_expert", 2, 9, 20, pytest.approx(2 * per_step))]


def test_an_expert_that_came_back_is_not_dead(tmp_path):
    assert alerts(tmp_path, lambda step, experts: step == 2 and silence(experts, 9, 20)) == []


def squeeze(experts):
    experts[np.arange(len(experts)) % 4 > 0, 5] = range(8)


def test_a_layer_that_narrows_is_collapsing_since_that_step(tmp_path):
    harmed = [replace(rollout, experts=rollout.experts.copy()) for rollout in granite.rollouts()[1::2]]
    for rollout in harmed:
        squeeze(rollout.experts)
    shares = granite.load(harmed)[5] / granite.load(harmed)[5].sum()
    found = alerts(tmp_path, lambda step, experts: step in (1, 3, 4) and squeeze(experts), num_steps=5)
    assert found == [("collapsing_layer", 3, 5, None, pytest.approx(np.exp(-(shares * np.log(shares)).sum())))]


def test_a_layer_that_was_collapsed_from_the_start_is_reported(tmp_path):
    def collapse(step, experts):
        experts[:, 5] = range(8)

    assert alerts(tmp_path, collapse, num_steps=1) == [("collapsing_layer", 0, 5, None, pytest.approx(8))]


def test_load_without_steps_is_judged_by_the_hour(tmp_path, monkeypatch):
    def set_clock(step):
        class Clock(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=step)

        monkeypatch.setattr("routelake.lake.format.segment.datetime", Clock)

    found = alerts(tmp_path, lambda step, experts: step == 3 and silence(experts, 9, 20), 4, False, set_clock)
    assert [row[:4] for row in found] == [("dead_expert", None, 9, 20)]


def test_a_turn_that_never_came_is_missing_routing(tmp_path):
    rollout = granite.rollouts()[0]
    with routelake.Lake(tmp_path).create_run("r", granite.SHAPE).writer() as writer:
        writer.append("late", rollout.token_ids, rollout.experts[100:], start=100, step=7)
    query = "SELECT step, value FROM alerts WHERE kind = 'missing_routing'"
    assert routelake.connect(tmp_path).sql(query).fetchall() == [(7, 100)]


def test_a_step_that_has_partly_arrived_is_not_judged_until_it_is_whole_or_left_behind(tmp_path):
    run = routelake.Lake(tmp_path).create_run("r", granite.SHAPE, buckets=1)
    rollouts = granite.rollouts()[1::2]

    def kinds_after(step, numbers, narrow):
        with run.writer() as writer:
            for number in numbers:
                experts = rollouts[number].experts.copy()
                experts[: len(experts) * narrow, 5] = range(8)
                writer.append(f"{step}/{number}", None, experts, step=step)
        query = "SELECT DISTINCT kind, step FROM alerts WHERE layer = 5 ORDER BY ALL"
        return routelake.connect(tmp_path).sql(query).fetchall()

    assert kinds_after(0, range(16), narrow=False) == kinds_after(1, range(4), narrow=True) == []
    assert kinds_after(2, range(2), narrow=True) == []
    assert kinds_after(3, range(1), narrow=True) == [("collapsing_layer", 1), ("dead_expert", 1)]
    assert kinds_after(1, range(4, 16), narrow=False) == []
    run.finish()
    assert kinds_after(3, [], narrow=True) == [("collapsing_layer", 2), ("dead_expert", 2)]


def test_stats_gives_a_layers_dead_experts_one_line(tmp_path, routelake_cli):
    def harm(step, experts):
        experts[: len(experts) * (step > 1), 5] = range(8)
        experts[0] = -1

    dead = sum(kind == "dead_expert" for kind, *_ in alerts(tmp_path, harm))
    lines = routelake_cli("stats", tmp_path).out.partition("Alerts:")[2].splitlines()
    assert [line.split()[0] for line in lines[3:6]] == ["collapsing_layer", "missing_routing", "dead_expert"]
    assert dead > 10 and f"(and {dead - 1} more)" in lines[5]
