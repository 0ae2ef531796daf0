"""All that we need of vLLM beyond its public interface, and all that differs between its releases."""

import importlib
import inspect
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from routelake.errors import InputError

TESTED = ("0.30", "0.35", "0.36")

# For each class or module, the names that the plugin wraps, calls or reads. Its source must define each.
# Where releases differ, `|` stands between their names.
NAMES = {
    "vllm.v1.engine.core:EngineCore": "scheduler model_executor shutdown set_weight_version",
    "vllm.v1.engine.core:EngineCoreProc": "input_queue _handle_client_request _reject_utility_in_shutdown",
    "vllm.v1.engine.core": "plan_kv_cache|get_kv_cache_configs",
    "vllm.v1.engine.utils": "get_engine_process_shutdown_timeout",
    "vllm.v1.engine.core_client:MPClient": "core_engines utility_results",
    "vllm.v1.engine.core_client:SyncMPClient": "_send_input call_utility",
    "vllm.v1.engine.core_client:AsyncMPClient": "_send_input _call_utility_async client_index",
    "vllm.v1.engine.core_client:DPAsyncMPClient": "get_core_engine_for_request",
    "vllm.v1.engine.output_processor:OutputProcessor": (
        "request_states add_request process_outputs abort_requests _finish_request _update_stats_from_finished"
    ),
    "vllm.v1.engine.output_processor:RequestState": "external_req_id prompt_token_ids detokenizer logprobs_processor",
    "vllm.v1.engine:EngineCoreRequest": "prompt_token_ids mm_features",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "identifier mm_position",
    "vllm.v1.request:Request": "_all_token_ids num_prompt_tokens num_computed_tokens sampling_params",
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "requests kv_cache_manager kv_cache_config schedule _preempt_request _free_request get_num_unfinished_requests"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool get_blocks",
    "vllm.v1.core.block_pool:BlockPool": "get_new_blocks",
    "vllm.v1.core.sched.output:SchedulerOutput": "kv_cache_block_copies scheduled_new_reqs num_scheduled_tokens",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "worker initialize_from_config",
    "vllm.v1.worker.gpu_worker:Worker": "model_runner compile_or_warm_up_model execute_model shutdown",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "block_tables input_buffers _dummy_run get_model",
    "vllm.model_executor.layers.fused_moe.routed_experts_capturer": "bind_routed_experts_capturer",
    "vllm.model_executor.layers.fused_moe.routed_experts_capturer:RoutedExpertsCapturer": "capture device_buffer",
}
SERVER_NAMES = {
    "vllm.entrypoints.launchers.app": "attach_endpoint_plugins",
    "vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware": "verify_token",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "to_sampling_params",
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "to_sampling_params",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": "to_sampling_params",
}


def find(name: str) -> Any:
    """The module, or the class, whose path ends in `name`."""
    [path] = [path for path in NAMES | SERVER_NAMES if path.endswith(name)]
    module, _, member = path.partition(":")
    return getattr(importlib.import_module(module), member) if member else importlib.import_module(module)


def moved_names() -> list[str]:
    """Those that this vLLM lacks. It reads the source, since most are set only on instances."""
    moved = []
    for path, names in (NAMES | SERVER_NAMES).items():
        try:
            source = inspect.getsource(find(path))
        except (ImportError, AttributeError):
            source = ""
        moved += [f"{path}.{name}" for name in names.split() if not re.search(rf"\b({name})\b", source)]
    return moved


def check_version(untested: bool) -> None:
    version = importlib.import_module("vllm").__version__
    if version.startswith(tuple(f"{release}." for release in TESTED)):
        return
    if not untested:
        raise InputError(
            f"routelake has been run in vLLM {', '.join(TESTED)}, and this is {version}: "
            'to try it all the same, add "untested_version": true to its option'
        )
    if moved := moved_names():
        raise InputError(f"routelake cannot record vLLM {version}, which has no {', '.join(moved)}")


def wrap_class(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Make a method of every instance call `wrapper(original, self, ...)`, with `original` bound."""
    method = getattr(owner, name)

    @wraps(method)
    def replacement(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(method, self), self, *args, **kwargs)

    setattr(owner, name, replacement)


def kv_planner() -> tuple[Any, str]:
    """Where the function lies that shares out the KV cache's memory. The first thing that it returns is a plan."""
    core = find("engine.core")
    return core, "plan_kv_cache" if hasattr(core, "plan_kv_cache") else "get_kv_cache_configs"  # before 0.36


def token_group(kv_cache_config: Any) -> tuple[int, int]:
    """The KV cache group that keeps a slot for every token of a request: its number, and its page size."""
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        if hasattr(group, "manager_cls"):  # from 0.35
            if group.manager_cls.__name__ == "FullAttentionManager" and group.uses_slot_mapping:
                return number, group.block_size
        elif importlib.import_module("vllm.v1.kv_cache_interface").is_full_attention_spec(group.kv_cache_spec):
            return number, group.kv_cache_spec.block_size
    raise InputError("routelake keeps routing by KV slot, and this model has no layer with full attention")


def step_buffers(runner: Any, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The KV slots, token ids and positions of each step. Their addresses are fixed, as CUDA graphs need."""
    if hasattr(runner, "input_buffers"):  # the V2 runner
        return runner.block_tables.slot_mappings[group], runner.input_buffers.input_ids, runner.input_buffers.positions
    return runner.input_batch.block_table[group].slot_mapping.gpu, runner.input_ids.gpu, runner.positions


def own_capturer(runner: Any) -> Any:
    """vLLM's, if `--enable-return-routed-experts` is on."""
    connector = getattr(runner, "aux_output_connector", None)  # from 0.35
    return getattr(runner, "routed_experts_capturer", None) if connector is None else connector._capturer


def new_capturer(config: Any, kv_cache_config: Any) -> Any:
    capturer = find("RoutedExpertsCapturer")
    more = [kv_cache_config] if "kv_cache_config" in inspect.signature(capturer).parameters else []  # 0.30
    return capturer(config.scheduler_config.max_num_batched_tokens, config, *more)


def buffered_ids(capturer: Any, layer: int) -> torch.Tensor:
    """One layer's part of a capturer's buffer. With 0.36's `compact_layers`, that has no room for dense layers."""
    slots = getattr(capturer, "layer_slots", None)
    return capturer.device_buffer[:, layer if slots is None else slots[layer]]  # type: ignore[no-any-return]


def num_local_tokens(config: Any, num_routed: int) -> int:
    """The padded size of this engine's step, of which a router may see a shard, or see other engines' tokens too."""
    context = importlib.import_module("vllm.forward_context").get_forward_context()
    if context.dp_metadata is not None:
        return int(context.dp_metadata.num_tokens_across_dp_cpu[config.parallel_config.data_parallel_rank])
    return num_routed if context.batch_descriptor is None else int(context.batch_descriptor.num_tokens)


def sampled_logprobs(state: Any) -> list[float] | None:
    """Of a request's output tokens, if it asked for logprobs. Each position lists the sampled token first."""
    positions = state.logprobs_processor.logprobs
    if hasattr(positions, "start_indices"):  # flat
        values = positions.logprobs[:]
        return [values[start] for start in positions.start_indices]
    return None if positions is None else [next(iter(position.values())).logprob for position in positions]
