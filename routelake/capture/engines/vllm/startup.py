"""Reading the option, refusing what cannot be recorded rightly, and hooking the plugin's parts into vLLM."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from vllm import envs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.vllm import internals
from routelake.capture.engines.vllm.front_end import FrontEnd
from routelake.capture.engines.vllm.scheduler import SchedulerTap
from routelake.capture.engines.vllm.worker import WorkerTap, device_bytes
from routelake.engine_log import log_through
from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.models.config import read_shape
from routelake.models.patches import wrap

_OPTION = "routelake"
_STOP_SECONDS = 10.0  # for the engine's processes, which `vllm serve` would kill at once


@dataclass(frozen=True)
class Setup:
    options: Options
    shape: ModelShape
    format_version: int


class _Carrier(dict[str, Any]):
    """Stands for our option in vLLM's configuration, and hooks the plugin into each process that unpickles it.

    As a dict it is empty. vLLM hashes the configuration, and a new run's name is no reason to compile the model again.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Carrier, (self.setup,)


def turn_on(config: Any) -> None:
    options = Options.read(config.additional_config[_OPTION])
    internals.check_version(options.untested_version)
    for setting, in_use in _unsupported(config).items():
        if in_use:
            raise InputError(f"routelake cannot record vLLM with {setting}")
    shape = read_shape(config.model_config.hf_config)
    setup = Setup(options, shape, options.open_run(shape, config.model_config.model).format_version)
    config.additional_config = config.additional_config | {_OPTION: _Carrier(setup)}


def _unsupported(config: Any) -> dict[str, Any]:
    parallel, model = config.parallel_config, config.model_config
    return {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "micro-batching (--enable-dbo)": parallel.use_ubatching,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "a specialised decode back end": config.additional_config.get("decode_backend", "auto") != "auto",
        "its old executor for Ray": parallel.distributed_executor_backend == "ray"
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
        "the Rust front end": envs.VLLM_USE_RUST_FRONTEND,
        "a model that does not generate": model.runner_type != "generate",
        "a model that runs a layer several times": getattr(model.hf_text_config, "num_layer_visits", None),
        "zero-compute experts, whose ids it replaces": getattr(model.hf_text_config, "zero_expert_num", None),
        "torch.compile on a CPU: add --enforce-eager": config.device_config.device_type == "cpu"
        and not model.enforce_eager,
    }


def _setup_of(config: Any) -> Setup | None:
    carrier = config.additional_config.get(_OPTION) if isinstance(config.additional_config, dict) else None
    return carrier.setup if isinstance(carrier, _Carrier) else None


@cache
def _install() -> None:
    """An engine without our option in the same process passes through these wrappers unchanged."""
    log_through(logging.getLogger("vllm"))
    for engine in (AsyncLLM, LLMEngine):
        internals.wrap_class(engine, "__init__", _start_front_end)
    internals.wrap_class(internals.find(":EngineCore"), "__init__", _start_core)
    internals.wrap_class(internals.find("WorkerWrapperBase"), "initialize_from_config", _start_worker)
    wrap(*internals.kv_planner(), _leave_room)
    wrap(internals.find("engine.utils"), "get_engine_process_shutdown_timeout", _allow_time_to_stop)


def _start_front_end(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if setup := _setup_of(engine.vllm_config):
        engine.routelake = FrontEnd(engine, setup.options, setup.format_version, offline=isinstance(engine, LLMEngine))
        if "vllm.entrypoints.launchers.app" in sys.modules:
            from routelake.capture.engines.vllm.routes import install_routes

            install_routes(setup.format_version, setup.options.branch)


def _start_core(original: Callable[..., None], core: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _setup_of(core.vllm_config):
        SchedulerTap(core)


def _start_worker(original: Callable[..., None], wrapper: Any, kv_cache_configs: list[Any]) -> None:
    original(kv_cache_configs)  # our memory comes after, outside the pools that sleep gives up
    if setup := _setup_of(wrapper.vllm_config):
        WorkerTap(wrapper.worker, kv_cache_configs[wrapper.global_rank], setup.options, setup.shape)


def _leave_room(original: Callable[..., Any], config: Any, layers: Any, available: list[int], *more: Any) -> Any:
    """Take our memory out of the KV cache's, unless the user has sized that, or vLLM sizes it after the warm-up."""
    planned, cache = original(config, layers, available, *more), config.cache_config
    sized = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if not (setup := _setup_of(config)) or sized or getattr(cache, "enable_extensible_kv_cache", False):
        return planned
    ours = device_bytes(planned[0], setup.options, setup.shape)
    return original(config, layers, [each - ours for each in available], *more)


def _allow_time_to_stop(original: Callable[..., float | None], *args: Any) -> float:
    """Running requests are aborted as before. An engine that has stopped is not waited for."""
    return max(original(*args) or 0, _STOP_SECONDS)
