"""All that we use of TRL's insides. `check` says which part has moved."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trl
from trl.generation import vllm_client, vllm_generation

from routelake.errors import InputError
from routelake.models.patches import wrap

TESTED = "1.20"

# By our name for it: a method of GRPOTrainer, and the parameters that it begins with.
STEPS = {
    "make_batch": ("_generate_and_score_completions", "inputs"),
    "generate": ("_generate", "prompts"),
    "generate_turn": ("_generate_single_turn", "prompt_ids images multimodal_fields num_generations"),
    "reward": ("_calculate_rewards", "inputs prompts completions completion_ids_list"),
    "loss": ("compute_loss", "model inputs"),
    "logprobs": ("_get_per_token_logps_and_entropies", "model input_ids attention_mask logits_to_keep"),
}
# What the source of each must still mention: the keys of a batch, attributes, and the calls that we step into.
_MENTIONS = {
    (trl.GRPOTrainer, "_compute_loss"): '"completion_mask" "tool_mask" "sampling_per_token_logps"',
    (trl.GRPOTrainer, "_generate_single_turn"): "unwrapped_model.generate(",
    (trl.GRPOTrainer, "_generate_and_score_completions"): 'self.ref_model adapter_name="ref" self.reward_weights',
    (trl.GRPOTrainer, "log"): "self._metrics[mode]",
    (vllm_generation.VLLMGeneration, "_init_vllm"): "LLM( self.llm self.tp_group self.vllm_client",
    (vllm_generation.VLLMGeneration, "generate"): "self.llm.generate( sampling_params= prompts=ordered",
    (vllm_client.VLLMClient, "generate"): "generation_kwargs return_sampling_mask self.base_url /v1/completions",
}


def check() -> None:
    methods = [(trl.GRPOTrainer, *each) for each in STEPS.values()] + [
        (vllm_client.VLLMClient, "generate", "prompts features n")
    ]
    for owner, name, parameters in methods:
        found = list(inspect.signature(getattr(owner, name, lambda: None)).parameters)[1:]
        if found[: len(parameters.split())] != parameters.split():
            raise _moved(f"{owner.__name__}.{name}({', '.join(parameters.split())})")


def check_source() -> None:
    """More than `check` can ask of a user's TRL, whose text may differ harmlessly."""
    for (owner, name), words in _MENTIONS.items():
        source = inspect.getsource(getattr(owner, name))
        if absent := [word for word in words.split() if word not in source]:
            raise _moved(f"{absent[0]} in {owner.__name__}.{name}")


def _moved(what: str) -> InputError:
    return InputError(f"routelake works with TRL {TESTED}, and TRL {trl.__version__} has no {what}")


def step_into(trainer: Any, steps: object) -> None:
    """Make each of `STEPS` call `steps.NAME(original, ...)`."""
    for ours, (theirs, _) in STEPS.items():
        wrap(trainer, theirs, getattr(steps, ours))


def add_metrics(trainer: Any, metrics: dict[str, float]) -> None:
    """TRL logs the mean over the steps since its last log."""
    for name, value in metrics.items():
        trainer._metrics["train"][name].append(value)


def is_reference(trainer: Any, model: Any) -> bool:
    """With PEFT, the reference is the policy itself, with its adapter off or with one named "ref"."""
    if model is trainer.ref_model:
        return True
    policy = trainer.accelerator.unwrap_model(trainer.model)
    return hasattr(policy, "has_active_enabled_adapter") and (
        not policy.has_active_enabled_adapter or policy.active_adapter == "ref"
    )


def sampled_mask(inputs: dict[str, Any]) -> Any:
    """[B, completion]: the tokens that the policy sampled, and that the loss counts."""
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)


def vllm_logprobs(inputs: dict[str, Any]) -> Any:
    return inputs.get("sampling_per_token_logps")


@contextmanager
def starting_vllm_with(option: dict[str, Any]) -> Iterator[None]:
    """TRL has no setting for the `additional_config` of the engine that it starts."""
    if (start := getattr(vllm_generation, "LLM", None)) is None:  # vLLM is not installed, and TRL will say so
        yield
        return
    vllm_generation.LLM = partial(start, additional_config={"routelake": option})
    try:
        yield
    finally:
        vllm_generation.LLM = start


def colocated_engine(trainer: Any) -> tuple[Any, Any]:
    """vLLM's `LLM`, and the process group whose prompts it runs together, if it has several ranks."""
    return trainer.vllm_generation.llm, getattr(trainer.vllm_generation, "tp_group", None)


def server_client(trainer: Any) -> Any:
    """Only the first process has one."""
    return getattr(trainer.vllm_generation, "vllm_client", None)


def send_one(generate: Callable[..., Any], number: int, tags: dict[str, Any], options: dict[str, Any]) -> Any:
    """One prompt of a call to the client's `generate`, with tags where the route that it chooses takes them."""
    features = options.get("features")
    by_tokens = features is not None or options.get("return_sampling_mask")
    given = options.get("generation_kwargs") or {}
    tagged = {"extra_args": given.get("extra_args", {}) | {"routelake": tags}} if by_tokens else {"routelake": tags}
    own = {"prompts": [options["prompts"][number]], "features": features and [features[number]]}
    return generate(**options | own | {"generation_kwargs": given | tagged})
