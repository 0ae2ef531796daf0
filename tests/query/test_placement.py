"""`routelake placement`. Its files are judged here with plain numpy, and by SQL's `balancedness`."""

import json
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import routelake
from routelake import ModelShape
from tests.capture.engines.sglang import live
from tests.query import granite

SHAPE = ModelShape(num_layers=3, num_experts=6, top_k=1, moe_layers=[1, 2])


@pytest.fixture
def place(routelake_cli, tmp_path):
    """The map, the report's mean balancedness by row, and its text."""

    def run(lake, name, *options):
        status, out, err = routelake_cli("placement", lake, "--run", name, "-o", tmp_path / "map.json", *options)
        assert status == 0, err
        [(key, held)] = json.loads((tmp_path / "map.json").read_text()).items()
        assert key == "physical_to_logical_map"
        means = {name: float(mean) for name, mean in re.findall(r"^(before|round|after)\D+(\d\.\d+)", out, re.M)}
        return np.array(held), means, out + err

    return run


def balancedness(loads, held, ranks):
    found = []
    for load in loads:
        for counts, row in zip(load, held, strict=True):
            by_rank = [sum(counts[e] / list(row).count(e) for e in part) for part in np.array_split(row, ranks)]
            found.append(np.mean(by_rank) / max(by_rank))
    return np.mean(found)


def write(folder, loads, before_each=lambda number: {"step": number}):
    """A request for each list of tokens by expert."""
    with routelake.Lake(folder).create_run("r", SHAPE).writer() as writer:
        for number, load in enumerate(loads):
            experts = np.repeat(np.arange(6), load)[:, None, None].repeat(2, axis=1)
            writer.append(str(number), None, experts, **before_each(number))
    return folder


@pytest.mark.parametrize("slots", [32, 40])
def test_the_report_is_the_files_balancedness_on_the_held_out_step(granite_lake, granite_sql, place, slots):
    held, means, out = place(granite_lake, "grpo", "--ranks", 8, "--slots", slots)
    last = granite.step_loads(cached=False)[3:]
    assert held.shape == (24, slots) and all(set(row) == set(range(32)) for row in held)
    assert "to steps 0-2" in out and "on step 3" in out
    assert means["before"] == pytest.approx(balancedness(last, [range(32)] * 24, 8), abs=6e-4)
    assert means["after"] == pytest.approx(balancedness(last, held, 8), abs=6e-4)
    in_turn = np.arange(32).reshape(4, 8).T.ravel()
    assert means["round"] == pytest.approx(balancedness(last, [in_turn] * 24, 8), abs=6e-4)
    query = "SELECT avg(balancedness) FROM balancedness('grpo', 8, ?, first_step := 3, cached := false)"
    assert granite_sql.execute(query, [held.tolist()]).fetchall()[0][0] == pytest.approx(means["after"], abs=6e-4)
    assert means["after"] > means["before"] + 0.15


def test_the_held_out_steps_do_not_reach_the_fit(tmp_path, place):
    early = [[90, 80, 10, 10, 5, 5]] * 3
    held, means, out = place(write(tmp_path / "a", [*early, [900, 1, 1, 1, 1, 1]]), "r", "--ranks", 2)
    against = np.where(np.isin(range(6), held[1, :3]), 1000, 1)
    other, means, out = place(write(tmp_path / "b", [*early, against]), "r", "--ranks", 2)
    assert np.array_equal(held, other) and means["after"] == 0.5 and "does worse" in out


def test_spare_slots_go_to_the_hot_expert_and_dense_layers_get_a_row(tmp_path, place):
    held, _, out = place(write(tmp_path / "a", [[10, 10, 10, 10, 300, 10]] * 2), "r", "--ranks", 4)
    assert held[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert sorted((held[1].reshape(4, 2) == 4).sum(axis=1)) == [0, 1, 1, 1]
    assert "--ep-size 4" in out and "--ep-num-redundant-experts 2" in out


def test_experts_that_are_busy_together_are_kept_apart(tmp_path, place):
    loads = [[50, 0, 50, 0, 0, 0], [0, 50, 0, 50, 0, 0]] * 4
    assert place(write(tmp_path / "a", loads), "r", "--ranks", 2)[1]["after"] == 1


@pytest.mark.parametrize(
    ("options", "fitted", "judged"),
    [
        ([], "steps 0-5", "steps 6-7"),
        (["--steps", "0-"], "steps 0-5", "steps 6-7"),
        (["--steps", "2-4"], "steps 2-4", "steps 5-7"),
        (["--steps", "5-"], "steps 5-7", "steps 0-4"),
        (["--test-steps", "3"], "7 steps from 0 to 7", "step 3"),
        (["--steps", "0-4", "--test-steps", "4-5"], "steps 0-3", "steps 4-5"),
    ],
)
def test_which_steps_are_held_out(tmp_path, place, options, fitted, judged):
    out = place(write(tmp_path / "a", [[1, 2, 3, 4, 5, 6]] * 8), "r", "--ranks", 2, *options)[2]
    assert f"to {fitted}." in out and f"on {judged}," in out


@pytest.mark.parametrize(("hours", "judged"), [(1, "the later load"), (0, "the other requests")])
def test_a_run_without_steps_is_split_by_time_or_else_by_request(tmp_path, place, monkeypatch, hours, judged):
    def set_clock(number):
        class Clock(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=hours * number)

        monkeypatch.setattr("routelake.lake.format.segment.datetime", Clock)
        return {}

    _, means, out = place(write(tmp_path / "a", [[3, 2, 2, 1, 0, 0]] * 4, set_clock), "r", "--ranks", 2)
    assert judged in out and (means["before"], means["after"]) == (0.571, 1)


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        (2, ["--ranks", 0], "ranks must be"),
        (2, ["--ranks", 7], "ranks must be"),
        (2, ["--ranks", 2, "--slots", 7], "multiple of 2 from 6 to 12, not 7"),
        (2, ["--ranks", 2, "--slots", 4], "multiple of 2 from 6 to 12, not 4"),
        (2, ["--ranks", 2, "--steps", "5-"], "has load in steps 0 to 1"),
        (2, ["--ranks", 2, "--test-steps", "0-"], "leave none to fit to"),
        (2, ["--ranks", 2, "--label", "a=b"], "no expert load that matches"),
        (2, ["--ranks", 2, "-o", "map.txt"], "must end in .json or .pt"),
        (1, ["--ranks", 2], "nothing is left to judge"),
        (0, ["--ranks", 2], "no expert load"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(tmp_path, routelake_cli, steps, options, cause):
    lake = write(tmp_path / "a", [[1] * 6] * steps)
    status, out, err = routelake_cli("placement", lake, "--run", "r", "-o", tmp_path / "map.json", *options)
    assert (status, out) == (1, "") and cause in err and not (tmp_path / "map.json").exists()


@pytest.mark.live
@pytest.mark.live_full
@pytest.mark.skipif(not live.PYTHON, reason="set ROUTELAKE_SGLANG_PYTHON: see .ci/sglang-env")
def test_sglang_loads_the_map_and_computes_what_it_did_without(tmp_path, place):
    model = live.save_model(tmp_path / "model")
    shape, prompts = (
        ModelShape(model.config.num_hidden_layers, model.config.num_experts, model.config.num_experts_per_tok),
        live.draw_prompts(0, 4),
    )
    with routelake.Lake(tmp_path / "history").create_run("r", shape).writer() as writer:
        for step, prompt in enumerate(prompts):
            writer.append(str(step), prompt, np.stack(list(live.true_rows(model, prompt).values()), 1), step=step)
    held, _, out = place(tmp_path / "history", "r", "--ranks", 2, "--slots", shape.num_experts + 2)
    flags = out.partition("Start SGLang with: ")[2].splitlines()[0]
    with live.serve(tmp_path, f"--tp-size 2 {flags}", SGLANG_LOG_EXPERT_LOCATION_METADATA="1") as server:
        server.check(model, prompts, server.generate_all(prompts))
        for rank, experts in enumerate(np.split(held[-1], 2)):
            assert f"ep{rank}={json.dumps(experts.tolist(), separators=(',', ':'))}" in server.log
