"""Runs in vLLM's environment, and holds the lake to vLLM's own routing in the same engine: offline.py SETUP FOLDER"""

import sys
import traceback
from functools import cache
from pathlib import Path

import numpy as np
import torch

import routelake
from routelake.capture import control
from routelake.lake.internal import snapshot_of, whole_segments
from tests.capture.engines.vllm.launch import ON_GPU, STAND_INS
from tests.capture.engines.vllm.models import VOCAB_SIZE, save_model
from tests.capture.hooks import router_outputs, stacked

_CONNECTOR = {"kv_connector": "Pretender", "kv_connector_module_path": f"{__package__}.connector", "kv_role": "kv_both"}

# The model's family, and the engine's options.
SETUPS = {
    "plain": ("qwen3_moe", {}),
    "in_process": ("qwen3_moe", {}),
    "eager": ("qwen3_moe", {"enforce_eager": True, "async_scheduling": False}),
    "alone": ("qwen3_moe", {"enable_return_routed_experts": False}),
    "speculation": (
        "qwen3_moe",
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}},
    ),
    "buffered": (  # from 0.36
        "qwen3_moe",
        {
            "worker_extension_cls": f"{__package__}.always_buffered.Extension",
            "aux_output_config": {"compact_layers": True},
        },
    ),
    "sized_by_vllm": (  # it needs the GPU to itself
        "qwen3_moe",
        {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": None, "gpu_memory_utilization": 0.15},
    ),
    "sliding_window": ("gpt_oss", {"dtype": "bfloat16"}),
    "linear_attention": (
        "qwen3_next",
        {"dtype": "bfloat16", "enable_prefix_caching": True, "gdn_prefill_backend": "triton"},
    ),
    "tensor_parallel": ("qwen3_moe", {"tensor_parallel_size": 2}),
    "expert_parallel": (
        "qwen3_moe",
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "worker_extension_cls": STAND_INS},
    ),
    "rebalanced": (  # for two_ranks.py
        "qwen3_moe",
        {
            "tensor_parallel_size": 2,
            "distributed_executor_backend": "external_launcher",
            "disable_custom_all_reduce": True,
            "enable_expert_parallel": True,
            "enable_eplb": True,
            "eplb_config": {"window_size": 4, "step_interval": 8, "num_redundant_experts": 4, "use_async": False},
            "enforce_eager": True,
            "enable_sleep_mode": False,
            "enable_return_routed_experts": False,  # it stops the second rank
        },
    ),
    "connector": (
        "qwen3_moe",
        {"kv_transfer_config": _CONNECTOR, "enable_return_routed_experts": False},
    ),
}


@cache
def _load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


class Check:
    def __init__(self, setup, folder):
        from vllm import LLM

        family, special = SETUPS[setup]
        self.setup, self.model = setup, str(folder / "model")
        self.branch = setup == "in_process"
        ours = {"lake": str(folder / "lake"), "run": "r", "batch_age": 600, "branch": self.branch}
        options = {
            "dtype": "bfloat16" if ON_GPU else "float32",
            "enforce_eager": not ON_GPU,
            "enable_sleep_mode": ON_GPU,
            "enable_return_routed_experts": True,
            "max_model_len": 1024,
            "max_num_seqs": 16,
            "max_num_batched_tokens": 640,
            "kv_cache_memory_bytes": 2**28,
            "num_gpu_blocks_override": 160 if family == "gpt_oss" else 64,  # so few that requests are preempted
            "block_size": 32,
            "gpu_memory_utilization": 0.05,
            "disable_log_stats": False,
            "additional_config": {"routelake": ours},
        } | special
        if speculation := options.get("speculative_config"):
            speculation["num_speculative_tokens"] = 3
        self.llm = LLM(self.model, **options)
        self.control, self.run = control(self.llm), routelake.Lake(folder / "lake").run("r")
        self.rng = np.random.default_rng(0)
        self.rows = self.differing = self.cached = 0

    def prompt(self, length, prefix=()):
        return {"prompt_token_ids": [*prefix, *self.rng.integers(4, VOCAB_SIZE, length).tolist()]}

    def params(self, max_tokens=24, tags=None, **options):
        from vllm import SamplingParams

        extra = None if tags is None else {"routelake": tags}
        return SamplingParams(max_tokens=max_tokens, extra_args=extra, **{"ignore_eos": True} | options)

    def generate(self, prompts, params):
        return self.compare(self.llm.generate(prompts, params, use_tqdm=False))

    def compare(self, outputs):
        """Every sample is in the lake as its caller got it. Returns their routings."""
        self.control.flush()
        routings = []
        for output in outputs:
            for sample in output.outputs:
                routing = self.run.get(sample.routelake_key)
                assert routing.token_ids.tolist() == [*output.prompt_token_ids, *sample.token_ids]
                assert (routing.sampled.sum(), routing.finish_reason) == (len(sample.token_ids), sample.finish_reason)
                self.compare_rows(routing, sample.routed_experts)
                if sample.logprobs:
                    given = [each[token].logprob for each, token in zip(sample.logprobs, sample.token_ids, strict=True)]
                    np.testing.assert_array_equal(routing.logprobs[routing.sampled], np.float32(given))
                self.cached += output.num_cached_tokens or 0
                routings.append(routing)
        return routings

    def compare_rows(self, routing, own):
        ours, valid = routing.experts[:-1], routing.valid[:-1]
        if own is None:
            wrong = (np.sort(ours) != np.sort(self.forward(routing.token_ids[:-1]))).any((1, 2))
        else:
            layers = slice(None) if self.setup == "buffered" else list(routing.layers)
            wrong = (ours != own[: len(ours), layers]).any((1, 2))
        # Another implementation breaks near ties in another way, and in bfloat16 there are many.
        allowed = 0 if own is not None else len(ours) * (0.6 if ON_GPU else 0.01)
        assert (wrong & valid).sum() <= allowed, (routing.request_id, np.flatnonzero(wrong & valid))
        assert valid.all(), (routing.request_id, np.flatnonzero(~valid))
        self.rows, self.differing = self.rows + len(ours), self.differing + int(wrong.sum())

    def forward(self, token_ids):
        with router_outputs(reference := _load(self.model)) as calls, torch.no_grad():
            reference(torch.tensor(token_ids[None]).long())
        return stacked(calls[0]).numpy()

    def step_until(self, condition):
        """The newest output of each request."""
        outputs = {}
        while not condition(outputs):
            outputs |= {output.request_id: output for output in self.llm.llm_engine.step()}
        return outputs

    def metric(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}")


def chunks_prefixes_samples_and_preemptions(check):
    shared = check.prompt(200)["prompt_token_ids"]
    check.generate(check.prompt(700, shared), check.params(logprobs=1))
    prompts = [check.prompt(int(length), shared) for length in check.rng.integers(1, 120, 12)]
    check.generate(prompts, check.params(120, n=2, logprobs=0, flat_logprobs=True, top_k=2))
    if check.setup != "linear_attention":
        assert check.cached and (check.metric("num_preemptions") or check.setup in ("sliding_window", "sized_by_vllm"))
    if "speculative_config" in SETUPS[check.setup][1]:
        assert 0 < check.metric("spec_decode_num_accepted_tokens") < check.metric("spec_decode_num_draft_tokens")


def cached_tokens_are_the_engines_own_count(check):
    check.generate(prompt := check.prompt(700), check.params())
    [output] = check.llm.generate(prompt, check.params(), use_tqdm=False)
    [routing] = check.compare([output])
    [segment] = whole_segments(snapshot_of(check.run).lookup([routing.request_id])[0].segments).to_pylist()
    assert segment["cached_tokens"] == output.num_cached_tokens


def stop_strings_cut_what_the_engine_ran_on_to(check):
    routings = check.generate([check.prompt(20) for _ in range(12)], check.params(20, stop=["77", "w1"], logprobs=0))
    assert {routing.finish_reason for routing in routings} >= {"stop"}


def tags_and_turns(check):
    tags = {"request_id": "task", "step": 3, "group": 7, "labels": {"domain": "code"}, "final": False}
    [first] = check.llm.generate(check.prompt(40), check.params(tags=tags), use_tqdm=False)
    history = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    later = tags | {"final": True, "start": len(history) - 1}
    [second] = check.llm.generate(check.prompt(9, history), check.params(tags=later), use_tqdm=False)
    check.control.flush()
    routing = check.run.get("task")
    assert routing.token_ids.tolist() == [*second.prompt_token_ids, *second.outputs[0].token_ids]
    assert (routing.complete, routing.step, routing.group, routing.labels) == (True, 3, "7", {"domain": "code"})
    assert routing.valid[:-1].all() and [part.start for part in check.run.segments("task")] == [0, len(history) - 1]
    samples = check.generate(check.prompt(5), check.params(n=2, tags={"request_id": "pair"}))
    assert [routing.request_id for routing in samples] == ["pair#0", "pair#1"]


def each_sample_of_a_later_turn_has_its_own_start(check):
    if check.branch:
        [first] = check.llm.generate(check.prompt(40), check.params(n=2, tags={"request_id": "fork"}), use_tqdm=False)
        history = [*first.prompt_token_ids, *first.outputs[1].token_ids]
        later = check.params(n=2, tags={"request_id": "fork", "start": len(history) - 1})
        [second] = check.llm.generate(check.prompt(9, history), later, use_tqdm=False)
        check.control.flush()
        branched, continued = check.run.get_many([sample.routelake_key for sample in second.outputs])
        assert (branched.parent, continued.request_id) == ("fork#0", "fork#1")
        for routing, sample in zip((branched, continued), second.outputs, strict=True):
            check.compare_rows(routing, sample.routed_experts)


def a_start_past_the_prompt_loses_no_sampled_row(check):
    from vllm.exceptions import VLLMValidationError

    prompt, params = check.prompt(10), check.params(tags={"request_id": "late", "start": 20})
    if check.branch:
        check.llm.generate(prompt, params, use_tqdm=False)
        check.control.flush()
        assert [part.start for part in check.run.segments("late")] == [9]
        return
    try:
        check.llm.generate(prompt, params, use_tqdm=False)
    except VLLMValidationError as error:
        assert "only 10 tokens" in str(error)
    else:
        raise AssertionError("it was not refused")


def an_abort_stores_what_the_caller_had(check):
    engine, prompt = check.llm.llm_engine, check.prompt(30)
    engine.add_request("a", prompt, check.params(900, tags={"request_id": "aborted"}))
    [output] = check.step_until(lambda outputs: outputs and len(outputs["a"].outputs[0].token_ids) > 5).values()
    got = list(output.outputs[0].token_ids)
    engine.add_request("b", prompt, check.params(900, tags={"request_id": "unsampled"}))
    engine.abort_request(["a", "b"])
    check.control.flush()
    routing, unsampled = check.run.get_many(["aborted", "unsampled"])
    assert (routing.token_ids.tolist(), routing.finish_reason) == ([*prompt["prompt_token_ids"], *got], "abort")
    assert routing.valid[:-1].all() and unsampled.token_ids.tolist() == prompt["prompt_token_ids"]


def a_new_version_and_a_reset_in_mid_reply_keep_the_rows_that_sampled(check):
    check.llm.update_weight_version("4")
    check.llm.llm_engine.add_request("c", check.prompt(30), check.params(400, tags={"request_id": "across"}))
    check.step_until(lambda outputs: outputs and len(outputs["c"].outputs[0].token_ids) > 5)
    check.control.set_policy_version(5)
    paused = ON_GPU and check.setup != "alone"
    if paused:  # with its own capture or a connector, vLLM cannot reset the cache under a step
        check.llm.sleep(0, mode="keep")
        if check.setup == "in_process":  # nobody else collects the step in flight
            check.llm.llm_engine.step()
    assert check.llm.reset_prefix_cache(reset_running_requests=True)
    if paused:
        check.llm.wake_up()
    [routing] = check.compare(check.step_until(lambda outputs: outputs and outputs["c"].finished).values())
    versions = routing.policy_version[:-1]
    assert set(versions[:35]) == {4} and versions[-1] == 5 and (np.diff(versions) >= 0).all()


def nothing_is_stored_while_suspended(check):
    prompt, before = check.prompt(700), check.run.request_ids()  # a hybrid model's pages have 320 tokens
    check.control.suspend()
    check.llm.generate(prompt, check.params(), use_tqdm=False)
    check.control.resume()
    check.control.flush()
    assert check.run.request_ids() == before
    [output] = check.llm.generate(prompt, check.params(), use_tqdm=False)
    check.control.flush()
    valid = check.run.get(output.outputs[0].routelake_key).valid[:-1]
    cached = output.num_cached_tokens
    assert cached and not valid[:cached].any() and valid[cached:].all()


def kv_that_comes_back_is_missing_though_the_table_once_held_the_same_tokens(check):
    prompt, params = check.prompt(257), check.params()
    check.generate(prompt, params)
    assert check.llm.reset_prefix_cache()
    if check.setup != "connector":
        check.generate(prompt, params)
        return
    params.extra_args = {"kv_transfer_params": {"loaded": 256}}
    [output] = check.llm.generate(prompt, params, use_tqdm=False)
    check.control.flush()
    valid = check.run.get(output.outputs[0].routelake_key).valid
    assert not valid[:256].any() and valid[256:-1].all()


def sleep_and_wake(check):
    if ON_GPU:
        check.llm.sleep(1)
        check.llm.wake_up()
        check.generate([check.prompt(100) for _ in range(8)], check.params())


def new_weights_route_anew(check):
    if not ON_GPU or SETUPS[check.setup][0] != "qwen3_moe":  # the CPU build does not pack reloaded experts again
        return
    [before] = check.generate(prompt := check.prompt(200), check.params())
    check.model = save_model(Path(check.model).with_name("trained"), seed=1)
    check.llm.collective_rpc("reload_weights", kwargs={"weights_path": check.model})
    check.llm.update_weight_version("9")
    assert check.llm.reset_prefix_cache()
    [after] = check.generate(prompt, check.params())
    assert (before.experts[:200] != after.experts[:200]).any((1, 2)).all() and set(after.policy_version[:-1]) == {9}


def main(setup, folder):
    check, failed = Check(setup, Path(folder)), []
    for part in (
        chunks_prefixes_samples_and_preemptions,
        cached_tokens_are_the_engines_own_count,
        stop_strings_cut_what_the_engine_ran_on_to,
        tags_and_turns,
        each_sample_of_a_later_turn_has_its_own_start,
        a_start_past_the_prompt_loses_no_sampled_row,
        an_abort_stores_what_the_caller_had,
        a_new_version_and_a_reset_in_mid_reply_keep_the_rows_that_sampled,
        nothing_is_stored_while_suspended,
        kv_that_comes_back_is_missing_though_the_table_once_held_the_same_tokens,
        sleep_and_wake,
        new_weights_route_anew,
    ):
        try:  # an engine takes long to start, so one run shows every failure
            part(check)
        except Exception:
            failed.append(part.__name__)
            traceback.print_exc()
    stats = check.control.stats()
    print(f"{check.differing} of {check.rows} rows differ, {check.metric('num_preemptions')} preemptions")
    assert (failed, stats["errors"], stats["lost_requests"]) == ([], 0, 0)
    last = check.params(tags={"request_id": "last"}, stop=["w"])  # which no step and no flush follows
    assert check.llm.generate(check.prompt(9), last, use_tqdm=False)[0].outputs[0].finish_reason == "stop"


if __name__ == "__main__":
    main(*sys.argv[1:])
