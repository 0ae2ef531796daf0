import numpy as np
import torch
from transformers import AutoModelForCausalLM

import routelake
from tests.cli.tiny_folder import save_tiny_model


def test_the_continuous_engine_shares_prefixes_and_stores_what_a_forward_pass_routes(routelake_cli, tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    (tmp_path / "p.csv").write_text("prompt,domain\n" + "".join(f"{'ab' * 20}{'a' * n},d{n}\n" for n in range(3)))
    ended = routelake_cli(
        *("record", tmp_path / "lake", "--run", "r", "--model", model, "--prompts", tmp_path / "p.csv"),
        *("--engine", "continuous", "--samples", 2, "--batch-size", 2, "--max-new-tokens", 5),
        *("--step", 4, "--policy-version", 9),
    )
    assert (ended.status, "Recorded 6 requests" in ended.out) == (0, True), ended.err

    run = routelake.Lake(tmp_path / "lake").run("r")
    network, seen = AutoModelForCausalLM.from_pretrained(model), []
    for layer in network.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, arguments, output: seen.append(output[2]))
    routings = run.get_many(run.request_ids())
    assert sorted(routing.labels["domain"] for routing in routings) == ["d0", "d0", "d1", "d1", "d2", "d2"]
    for routing in routings:
        assert (routing.step, routing.complete, set(routing.policy_version)) == (4, True, {9})
        assert np.isfinite(routing.logprobs[routing.sampled]).all()
        seen.clear()
        network(torch.from_numpy(routing.token_ids[None, :-1]))
        np.testing.assert_array_equal(routing.experts[:-1], torch.stack(seen, 1))
    ((cached,),) = routelake.connect(tmp_path / "lake").sql("SELECT max(cached_tokens) FROM segments").fetchall()
    assert cached == 32
