"""Every name of verl's that routelake wraps or calls, and the only uses of those that are private."""

import importlib
import inspect
import logging
from collections.abc import Callable
from functools import reduce
from typing import Any

from routelake.errors import InputError
from routelake.models.patches import Wrapper, wrap

logger = logging.getLogger("routelake.train")

RELEASE = "0.9.1"

_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_AGENT = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
_WORKER = "verl.workers.engine_workers:TrainingWorker"
_FSDP = "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead"
_MEGATRON = "verl.workers.engine.megatron.transformer_impl"
_SERVERS = {
    "vllm": "verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer",
    "sglang": "verl.workers.rollout.sglang_rollout.async_sglang_server:SGLangHttpServer",
}
_ENGINE_ATTRIBUTES = {"vllm": "engine", "sglang": "tokenizer_manager"}

# By the part of a job that can import them: each function, with the parameters that we know by name.
NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "driver": {
        f"{_TRAINER}.init": (),
        f"{_TRAINER}.fit": ("agent_loop_manager",),
        f"{_TRAINER}.step": ("metrics",),
        f"{_TRAINER}.on_sample_end": (),
        f"{_TRAINER}._balance_batch": ("batch",),
        f"{_TRAINER}._save_checkpoint": (),
        f"{_AGENT}._run_agent_loop": ("sampling_params", "trajectory", "agent_name"),
        f"{_AGENT}._agent_loop_postprocess": ("output", "validate"),
        "verl.workers.rollout.llm_server:LLMServerClient.generate": ("prompt_ids", "sampling_params"),
        f"{_WORKER}.infer_batch": ("data",),
        f"{_WORKER}.train_mini_batch": ("data",),
    },
    "fsdp": {
        f"{_FSDP}.forward_backward_batch": ("data",),
        f"{_FSDP}.prepare_model_inputs": ("micro_batch",),
    },
    "megatron": {f"{_MEGATRON}:set_router_replay_data": ("layers_topk_idx", "replay_mask")},
    **{name: {f"{server}.launch_server": (), f"{server}.set_global_steps": ()} for name, server in _SERVERS.items()},
}


def moved(part: str) -> list[str]:
    """The names of this part that the installed verl lacks."""
    lost = []
    for name, parameters in NAMES[part].items():
        try:
            known = inspect.signature(find(name)).parameters
        except (AttributeError, ModuleNotFoundError):
            lost.append(name)
        else:
            lost += [f"{name}({parameter})" for parameter in parameters if parameter not in known]
    return lost


def check(part: str) -> None:
    release = find("verl:__version__")
    if lost := moved(part):
        raise InputError(f"routelake was made for verl {RELEASE}, and verl {release} has no {', '.join(lost)}")
    if part == "driver" and release != RELEASE:
        logger.warning("routelake has been run in verl %s, and not in %s", RELEASE, release)


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(getattr, path.split("."), importlib.import_module(module))


def after_balancing(trainer: Any, action: Callable[[Any], None]) -> None:
    """`action` gets each batch in its final order, with verl's padding samples, before any worker does."""

    def balance(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        action(batch := original(*args, **kwargs))
        return batch

    wrap(trainer, "_balance_batch", balance)


def wrap_saving(trainer: Any, wrapper: Wrapper) -> None:
    wrap(trainer, "_save_checkpoint", wrapper)


def wrap_agent_loops(worker: Any, run: Wrapper, publish: Wrapper) -> None:
    """`run` goes round a whole trajectory. Inside it, `publish` goes round scoring it and putting it in the queue."""
    wrap(worker, "_run_agent_loop", run)
    wrap(worker, "_agent_loop_postprocess", publish)


def wrap_megatron_targets(wrapper: Wrapper) -> None:
    wrap(importlib.import_module(_MEGATRON), "set_router_replay_data", wrapper)


def actor_of(process: Any) -> Any:
    """The policy's `TrainingWorker`, in a process that may also hold a critic and a reference."""
    return next(role.actor for role in process.worker_dict.values() if getattr(role, "actor", None) is not None)


def engine_of(server: Any) -> Any:
    """What `capture.control` takes. Only a replica's first node has it."""
    return getattr(server, _ENGINE_ATTRIBUTES[server.config.name]) if server.node_rank == 0 else None
