import dataclasses
import gc
import threading
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import input_outputs
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

from routelake.capture import model_shape, record_continuous
from routelake.errors import InputError
from tests.capture.engines.transformers.engine_witness import Witness
from tests.kernels.common import DEVICE, needs_gpu
from tests.tiny_models import tiny_model
from tests.train.samples import new_run

SYSTEM = list(range(10, 22))  # three blocks
PROMPTS = [[*SYSTEM, 30, 31, 32], [*SYSTEM, 33], SYSTEM, [40, 41], [*SYSTEM, 30, 31, 32], SYSTEM, [*SYSTEM[:9], 50]]
MODES = [
    pytest.param({}, id="eager"),
    pytest.param({"use_cuda_graph": False, "use_async_batching": True}, id="async"),
    pytest.param({"use_cuda_graph": True, "use_async_batching": False}, id="graphs", marks=needs_gpu),
    pytest.param({"use_cuda_graph": True, "use_async_batching": True}, id="graphs-async", marks=needs_gpu),
]


@pytest.fixture(autouse=True)
def zeroed_kv_cache(monkeypatch):
    """Release 5.17 warms up on memory that it never wrote, and a NaN there ends in a device-side assert."""
    create = PagedAttentionCache.__init__

    def create_zeroed(cache, *args, **kwargs):
        create(cache, *args, **kwargs)
        for tensor in getattr(cache, "key_cache", []) + getattr(cache, "value_cache", []):
            tensor.zero_()

    monkeypatch.setattr(PagedAttentionCache, "__init__", create_zeroed)


@pytest.fixture(autouse=True)
def streams_on_a_cpu(monkeypatch):
    """Asynchronous batching wants streams and events. Without them it schedules just as it does on a GPU."""
    if DEVICE.type == "cpu":
        create = input_outputs.ContinuousBatchingAsyncIOs.__init__

        def create_on_cpu(io, *args, **kwargs):
            io._supported_device_types = ["cpu"]
            with patch.object(torch, "Event"), patch.object(input_outputs, "create_device_stream"):
                create(io, *args, **kwargs)

        monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "__init__", create_on_cpu)


def engine(**options):
    names = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    defaults = {"page_size" if "page_size" in names else "block_size": 4, "num_blocks": 96, "max_batch_tokens": 16}
    return ContinuousBatchingConfig(**{**defaults, "max_requests_per_batch": 8, "safety_margin": 0.0, **options})


def sampling(**options):
    return GenerationConfig(**{"do_sample": True, "max_new_tokens": 10, "eos_token_id": -1, **options})


def small(family="qwen3_moe", **overrides):
    return tiny_model(family, experts_implementation="batched_mm", **overrides).to(DEVICE)


def record(lake, model, config, engine_config, prompts=PROMPTS, **options):
    run = lake.create_run("run", model_shape(model))
    ids = [f"r{index}" for index in range(len(prompts) * (config.num_return_sequences or 1))]
    torch.manual_seed(0)
    with run.writer() as writer, record_continuous(model, writer) as recording:
        outputs = recording.generate_batch(
            prompts, config, request_ids=ids, continuous_batching_config=engine_config, **options
        )
    assert (recording.counters.requests, recording.counters.rows_missing) == (len(ids), 0)
    return outputs, run.get_many(ids)


@pytest.mark.parametrize("mode", MODES)
def test_prefix_hits_and_chunked_prefill_match_independent_hooks(lake, monkeypatch, mode):
    witness = Witness(model := small(), monkeypatch)
    outputs, routings = record(lake, model, sampling(), engine(return_logprobs=True, **mode))
    borrowed, _ = witness.check(outputs, routings)
    assert borrowed >= 24
    assert (witness.replays > 0) == bool(mode.get("use_cuda_graph"))
    for output, routing in zip(outputs.values(), routings, strict=True):
        np.testing.assert_allclose(routing.logprobs[routing.sampled], output.logprobs, 1e-6)
        assert routing.finish_reason == "length"


@pytest.mark.parametrize("mode", MODES)
def test_forced_preemption_keeps_the_rows_that_produced_the_tokens(lake, monkeypatch, mode):
    witness = Witness(model := small(), monkeypatch)
    outputs, routings = record(lake, model, sampling(max_new_tokens=24), engine(num_blocks=18, **mode))
    _, recomputed = witness.check(outputs, routings)
    assert recomputed >= 10


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")
def test_the_engines_reset_on_a_busy_gpu_does_not_blank_its_first_batch(lake, monkeypatch):
    reset, delayed = input_outputs.ContinuousBatchingAsyncIOs.reset, []

    def late_reset(io):
        delayed.append(torch.cuda._sleep(400_000_000))
        reset(io)

    def prepare_in_time(io, *args, **kwargs):
        assert torch.cuda.default_stream().query()
        prepare(io, *args, **kwargs)

    witness = Witness(model := small(), monkeypatch)
    prepare = input_outputs.ContinuousBatchingAsyncIOs.prepare_batch_tensors
    monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "reset", late_reset)
    monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "prepare_batch_tensors", prepare_in_time)
    witness.check(*record(lake, model, sampling(), engine(use_cuda_graph=False, use_async_batching=True)))
    assert delayed


@pytest.mark.parametrize("mode", MODES)
def test_requests_swapped_to_the_host_come_back_exact(lake, monkeypatch, mode):
    if DEVICE.type == "cpu":  # the engine pins its swap space, which takes a GPU
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    swapped, offload = [], OffloadingManager._offload_to_cpu
    monkeypatch.setattr(
        OffloadingManager, "_offload_to_cpu", lambda *args: swapped.append(offload(*args)) or swapped[-1]
    )
    witness = Witness(model := small(), monkeypatch)
    config = engine(num_blocks=18, cpu_offload_space=0.001, **mode)
    witness.check(*record(lake, model, sampling(max_new_tokens=24), config))
    assert any(swapped)


@pytest.mark.parametrize("mode", MODES)
def test_forks_inherit_the_prompt_and_stop_at_their_own_eos(lake, monkeypatch, mode):
    witness = Witness(model := small(), monkeypatch)
    config = sampling(num_return_sequences=3, eos_token_id=[3, 4, 5, 6, 7])
    outputs, routings = record(lake, model, config, engine(**mode), PROMPTS[:4])
    borrowed, _ = witness.check(outputs, routings)
    assert borrowed >= 2 * sum(len(prompt) - 1 for prompt in PROMPTS[:4])
    assert {routing.finish_reason for routing in routings} == {"stop", "length"}


def test_a_block_traded_for_an_identical_one_keeps_the_requests_own_rows(lake, monkeypatch):
    witness = Witness(model := small(), monkeypatch)
    outputs, routings = record(lake, model, sampling(), engine(max_batch_tokens=64), [[*SYSTEM, 30], [*SYSTEM, 31]])
    assert witness.check(outputs, routings) == (0, 0)
    assert routings[0].experts[:12].tolist() != routings[1].experts[:12].tolist()


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_sliding_layers_and_dense_layers_are_no_obstacle(lake, monkeypatch, family):
    witness = Witness(model := small(family, num_hidden_layers=4), monkeypatch)
    witness.check(*record(lake, model, sampling(), engine(), PROMPTS[:4]))


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="the engine compiles for over 20 s on one core")
def test_a_compiled_engine_is_recorded(lake, monkeypatch):
    torch.compiler.reset()
    witness = Witness(model := small(num_hidden_layers=1), monkeypatch)
    compiled = CompileConfig(backend="eager", mode=None, dynamic=False)
    config = engine(varlen_compile_config=compiled, use_cuda_graph=False)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    witness.check(*record(lake, model, sampling(max_new_tokens=1), config, PROMPTS[:1], warmup=False))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def test_a_model_with_only_sliding_layers_is_refused_by_name(lake):
    with pytest.raises(InputError, match=r"MixtralForCausalLM.*no full-attention layer"):
        record(lake, small("mixtral", sliding_window=8), sampling(), engine())


def test_a_layer_that_never_reports_is_named_at_the_first_step(lake):
    model = small()
    model.model.layers[2].mlp.forward = lambda hidden_states: hidden_states
    with pytest.raises(InputError, match="layer 2 handed over no ids"):
        record(lake, model, sampling(), engine())


def test_under_a_manager_a_prefix_hit_keeps_the_version_that_computed_it(lake):
    model = small()
    run = lake.create_run("run", model_shape(model))
    with run.writer() as writer, record_continuous(model, writer) as recording:
        manager = model.init_continuous_batching(sampling(max_new_tokens=2), engine())
        manager.start()  # and never stopped: leaving the block does that
        for version, name in enumerate(["old", "new"]):
            recording.set_policy_version(version)
            recording.add_request(manager, [*SYSTEM, 30 + version], request_id=name, group="g", step=version)
            assert manager.get_result(timeout=60).request_id == name
    assert not manager.is_running()
    new = run.get("new")
    assert new.policy_version[:-1].tolist() == [0] * 12 + [1] * 2
    np.testing.assert_array_equal(new.experts[:12], run.get("old").experts[:12])
    assert (new.group, new.step) == ("g", 1)


def test_a_cancelled_request_is_stored_as_far_as_it_came(lake, monkeypatch):
    witness, cancelled = Witness(model := small(), monkeypatch), threading.Event()
    run = lake.create_run("run", model_shape(model))
    with run.writer() as writer, record_continuous(model, writer):
        manager = model.init_continuous_batching(sampling(max_new_tokens=100), engine())

        def cancel_after_five_tokens():
            if witness.passes["a", len(SYSTEM) + 3]:
                manager.cancel_request("a")
                cancelled.set()

        witness.after_step = cancel_after_five_tokens
        manager.start()
        manager.add_request(SYSTEM, request_id="a")
        assert cancelled.wait(60)
    routing = run.get("a")
    assert (routing.finish_reason, routing.valid.tolist()) == ("abort", [True] * 16 + [False])
    assert routing.experts[:16].tolist() == [witness.passes["a", position][0].experts for position in range(16)]


@pytest.mark.parametrize("persistent", [False, True])
def test_several_calls_keep_their_own_ids_and_the_kv_cache_is_not_kept_alive(lake, persistent):
    model, caches = small(), []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: caches.append(weakref.ref(kwargs["cache"])), with_kwargs=True
    )
    run = lake.create_run("run", model_shape(model))
    with run.writer() as writer, record_continuous(model, writer) as recording:
        for step in range(2):
            outputs = recording.generate_batch(
                PROMPTS[:2],
                sampling(max_new_tokens=2),
                request_ids=[f"a{step}", f"b{step}"],
                labels=[None, {"domain": "math"}],
                step=step,
                continuous_batching_config=engine(),
                persistent_manager=persistent,
            )
            assert (caches[-1]() is not None) == persistent
    model.destroy_cached_continuous_batching_manager()
    gc.collect()
    assert caches[-1]() is None
    last = run.get("b1")
    assert (last.step, last.labels) == (1, {"domain": "math"})
    assert last.token_ids.tolist() == PROMPTS[1] + outputs["b1"].generated_tokens
    assert dataclasses.astuple(recording.counters) == (4, 0, 2 * (16 + 14), 0, 0)


def test_a_transformers_from_before_the_engine_that_we_wrap_is_refused_in_one_line():
    model = tiny_model("mixtral")
    refused = pytest.raises(InputError, match=r"needs transformers 5\.17 or newer, and this is 5\.9")
    with new_run(shape=model_shape(model)).writer() as writer, patch("transformers.__version__", "5.9.0"), refused:
        record_continuous(model, writer).__enter__()
