"""A real sglang.Engine with none of SGLang's own capture, pages of 16, no overlap, and a dense first layer."""

import json
import subprocess

import pytest

import routelake
from tests.capture.engines.sglang import live

pytestmark = live.LIVE

PROMPTS = live.draw_prompts(0, 6, length=40, stems=2)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    model = live.save_model(folder / "model", "glm4_moe")
    arguments = live.ON_A_CPU | {"model_path": str(folder / "model"), "page_size": 16, "disable_overlap_schedule": True}
    arguments |= {"chunked_prefill_size": 32, "sleep_on_idle": True}
    ended = subprocess.run(
        [live.PYTHON, "-P", live.HERE / "engine_program.py", json.dumps(arguments), json.dumps(PROMPTS)],
        env=live.environment(folder, ROUTELAKE_OPTIONS='{"only_tagged": true, "batch_age": 600}'),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0 and "routelake" not in ended.stderr, ended.stderr[-6000:]
    return model, routelake.Lake(folder / "lake").run("r"), json.loads(ended.stdout.splitlines()[-1])


def test_the_rows_are_exact_and_the_replies_carry_none(ran):
    model, run, seen = ran
    assert run.shape.moe_layers == (1, 2)
    assert any(reply["meta_info"]["cached_tokens"] for reply in seen["replies"])
    for at, reply in enumerate(seen["replies"]):
        routing = run.get(f"p{at}")
        assert (routing.token_ids.tolist(), routing.labels) == (PROMPTS[at] + reply["output_ids"], {"at": str(at)})
        assert not reply["meta_info"].get("routed_experts")
    for routing in run.get_many(run.request_ids()):
        live.assert_exact(model, routing)


def test_a_flush_commits_the_tagged_requests(ran):
    _, _, seen = ran
    assert sorted(seen["flushed"]) == ["n#0", "n#1", *(f"p{at}" for at in range(6))]
    counts = [seen[name]["requests"] for name in ("stats", "async stats", "from another loop")]
    assert counts == [8, 9, 9]


def test_cached_rows_keep_their_version(ran):
    _, run, _ = ran
    assert run.get("async").policy_version[:-1].tolist() == [4] * 32 + [5] * (len(PROMPTS[1]) + 19 - 32)


def test_a_shutdown_commits_what_has_finished(ran):
    _, run, seen = ran
    assert run.get("last").complete
    assert seen["after the end"] == "the engine has been shut down"


def test_a_program_can_catch_what_is_refused(ran):
    _, _, seen = ran
    assert "--pp-size 2" in seen["pipeline"]
    assert "has no 'stp'" in seen["bad tags"]
