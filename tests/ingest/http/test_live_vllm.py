"""A real vLLM with the middleware, called by the `openai` client, and its routing replayed in transformers.

ROUTELAKE_VLLM_PYTHON names the Python of an environment with vLLM; docs/ingest.md says how to make one.
"""

from contextlib import contextmanager

import numpy as np
import openai
import pytest

from tests.capture.engines.vllm.launch import PYTHON, serve

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SETTINGS = {"VLLM_CPU_KVCACHE_SPACE": "1", "OMP_NUM_THREADS": "2", "HF_HUB_OFFLINE": "0"}
FLAGS = (
    "--enable-return-routed-experts --middleware routelake.ingest.RoutingMiddleware "
    "--enforce-eager --dtype bfloat16 --max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 512 "
    "--enable-prompt-tokens-details"
)
STATIONS = " ".join(f"Station {number} reports {number * 7 % 31} mm of rain." for number in range(1, 13))

pytestmark = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_VLLM_PYTHON to start a vLLM")]


@contextmanager
def vllm(lake, log):
    with (
        serve(MODEL, FLAGS.split(), log, **SETTINGS, ROUTELAKE_LAKE=lake.url, ROUTELAKE_RUN="live") as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=600, max_retries=0) as client,
    ):
        yield client


def test_routing_from_a_live_vllm_replays_in_transformers(lake, tmp_path):
    with vllm(lake, tmp_path / "vllm.log") as client:

        def chat(*texts, n=1, headers=None, **body):
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
            options = {"max_tokens": 16, "logprobs": True, "n": n, "temperature": float(n > 1), "seed": 1}
            body |= {"return_token_ids": True}
            return client.chat.completions.create(
                model=MODEL, messages=messages, extra_body=body, extra_headers=headers, **options
            )

        pair = chat("Write a line of poetry.", n=2, headers={"x-routelake-step": "1", "x-routelake-group": "poem"})
        cold, hit = chat(f"{STATIONS} Which is driest?"), chat(f"{STATIONS} Which is wettest?")
        turns, question = {"x-routelake-request-id": "turns"}, "Explain what a data lake is."
        first = chat(question, headers=turns | {"x-routelake-final": "false"})
        assert not lake.run("live").get("turns").complete
        history, rows = (question, first.choices[0].message.content, "Give an example."), first.usage.total_tokens - 1
        second = chat(*history, headers=turns, routed_experts_prompt_start=rows)
        stream = client.completions.create(model=MODEL, prompt="One, two,", max_tokens=3, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream)

    log = (tmp_path / "vllm.log").read_text()
    assert "stream=false" in log and "5 replies were stored and 1 were not; 0 rows are missing" in log
    run, routings = lake.run("live"), []
    for reply in (pair, cold, hit, second):
        for choice in reply.choices:
            routings.append(routing := run.get(choice.routed_experts["request_id"]))
            assert routing.complete and routing.valid[:-1].all()
            assert routing.token_ids.tolist() == reply.prompt_token_ids + choice.token_ids
            logprobs = [entry.logprob for entry in choice.logprobs.content]
            assert routing.logprobs[-len(logprobs) :].tolist() == logprobs
    assert len(run.request_ids()) == 5 and (routings[1].step, routings[1].group) == (1, "poem")
    cached = hit.usage.prompt_tokens_details.cached_tokens
    assert cached > 0
    np.testing.assert_array_equal(routings[3].experts[:cached], routings[2].experts[:cached])
    assert routings[4].sampled.sum() == first.usage.completion_tokens + second.usage.completion_tokens

    figures = compare_with_transformers(routings)
    print({"tokens": sum(len(each.valid) for each in routings), "cached": cached} | figures)
    assert figures["same sets, replayed"] == 1
    assert figures["same sets, native"] > 0.8 > 0.1 > figures["same sets, shifted by a row"]
    assert figures["logprob error, replayed"] < 0.1


def compare_with_transformers(routings):
    import torch
    from transformers import AutoModelForCausalLM

    from routelake.models.moe import moe_layers
    from routelake.train import collate, replay

    model, used = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval(), []
    for layer in moe_layers(model):
        layer.experts.register_forward_pre_hook(lambda module, arguments: used.append(arguments[1].sort().values))

    def forward(routing):
        """The sets that reached the experts [N - 1, layers, K], and each sampled token's error in logprob."""
        used.clear()
        ids = torch.from_numpy(routing.token_ids)
        logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()
        return torch.stack(used, 1)[:-1].numpy(), np.abs(logprobs - routing.logprobs[1:])[routing.sampled[1:]]

    parts = []
    for routing in routings:
        stored = np.sort(routing.experts[:-1])
        with torch.no_grad():
            native, native_error = forward(routing)
            with replay(model, collate([routing])):
                replayed, replayed_error = forward(routing)
        parts.append(
            {
                "same sets, native": (native == stored).all(-1),
                "same sets, shifted by a row": (native[1:] == stored[:-1]).all(-1),
                "same sets, replayed": (replayed == stored).all(-1),
                "logprob error, native": native_error,
                "logprob error, replayed": replayed_error,
            }
        )
    return {name: float(np.concatenate([part[name] for part in parts]).mean()) for name in parts[0]}
