"""What routelake refuses in verl's configuration, and what it sets there."""

from typing import Any

from omegaconf import OmegaConf, open_dict

from routelake.errors import InputError
from routelake.train.integrations.job.settings import Settings

ENGINE_OPTION = "routelake"  # among the rollout's `engine_kwargs`, which is how it reaches the servers

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_MEGATRON_MODE = f"{_ACTOR}.megatron.router_replay.mode"


def check(config: Any, model_config: Any, settings: Settings) -> None:
    """`model_config` is the policy's, from transformers."""
    slices_images = hasattr(model_config, "vision_config") and config.actor_rollout_ref.actor.strategy != "megatron"
    sequence_parallel = ((1,), "verl slices a vision model's tokens inside the model, out of replay's sight")
    # Each setting's accepted values, and why there are no others.
    rules: dict[str, tuple[tuple[Any, ...], str]] = {
        f"{_ROLLOUT}.name": (("vllm", "sglang"), "only vLLM and SGLang record routing"),
        f"{_ROLLOUT}.disaggregation.enabled": ((False,), "the prompts' routing would stay on the prefill servers"),
        f"{_ROLLOUT}.enable_rollout_routing_replay": ((False,), "the lake takes the place of verl's own routing"),
        f"{_ACTOR}.strategy": (("fsdp", "fsdp2", "megatron"), "it replays in fsdp, fsdp2 and megatron"),
        _MEGATRON_MODE: (("disabled", "R3") if settings.replays else ("disabled",), "routelake sets this itself"),
        "skip.rollout_tq.enable": ((False,), "cached rollouts were not recorded in this run"),
    }
    if slices_images:
        rules[f"{_ACTOR}.ulysses_sequence_parallel_size"] = sequence_parallel
        rules[f"{_ACTOR}.fsdp_config.ulysses_sequence_parallel_size"] = sequence_parallel
    for name, (accepted, why) in rules.items():
        if (value := OmegaConf.select(config, name)) is not None and value not in accepted:
            raise InputError(f"routelake cannot run with {name}={value}: {why}")
    if settings.keep_steps is not None and config.trainer.v1.trainer_mode != "sync":
        _check_steps_kept(config.trainer, settings.keep_steps)


def _check_steps_kept(trainer: Any, keep_steps: int) -> None:
    """An asynchronous job trains on older steps' trajectories, and after a restart on those in its checkpoint."""
    if (lag := trainer.v1.sampler.max_off_policy_threshold) is None:
        raise InputError(
            "routelake's keep_steps cannot go with trainer.v1.sampler.max_off_policy_threshold=null: "
            "a trajectory of any age may still be trained on"
        )
    if keep_steps <= (needed := lag + max(trainer.save_freq, 0)):
        raise InputError(
            f"routelake's keep_steps={keep_steps} would drop routing that this asynchronous job still needs: "
            f"keep more than {needed} steps, which is max_off_policy_threshold + save_freq"
        )


def only_evaluates(config: Any) -> bool:
    """verl heeds `val_only` only after the validation before training."""
    return bool(config.trainer.get("val_only", False) and config.trainer.get("val_before_train", True))


def amend(config: Any, settings: Settings) -> None:
    with open_dict(config):
        config.actor_rollout_ref.rollout.engine_kwargs[ENGINE_OPTION] = settings.engine_option()
    if settings.replays and config.actor_rollout_ref.actor.strategy == "megatron":
        OmegaConf.update(config, _MEGATRON_MODE, "R3")
