"""Sampling rollouts through transformers' continuous batching, for `record --engine continuous`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from routelake.capture import record_continuous
from routelake.errors import RouteLakeError
from routelake.lake.write.writer import Writer

if TYPE_CHECKING:
    from routelake.rollouts.sampling import Rollout, Sampling

_PAGE_SIZE = 32  # prompts share whole pages
_STEP_TOKENS = 512


def generate_continuously(
    model: Any, writer: Writer, rollouts: list["Rollout"], sampling: "Sampling", report: Callable[[int], None]
) -> None:
    options = sampling.generation_options() | {"eos_token_id": model.generation_config.eos_token_id}
    generation = GenerationConfig(**options)  # type: ignore[no-untyped-call]
    with record_continuous(model, writer, when_full="wait") as recording:
        recording.set_policy_version(sampling.policy_version)
        manager = model.init_continuous_batching(generation, _engine_config(rollouts, sampling))
        # All are queued before the engine starts, so that a seed gives the same batches, and shared prefixes together.
        for rollout in sorted(rollouts, key=lambda rollout: rollout.prompt_ids):
            metadata: dict[str, Any] = {"group": rollout.group, "labels": rollout.labels, "step": sampling.step}
            recording.add_request(manager, rollout.prompt_ids, request_id=rollout.request_id, **metadata)
        manager.start()
        num_done = 0
        while num_done < len(rollouts):
            running = manager.is_running()
            result = manager.get_result(timeout=1)
            if result is None and running:
                continue
            if result is None or result.error:
                cause = result.error if result else "the engine stopped"
                raise RouteLakeError(f"continuous batching failed ({cause}): try --engine generate")
            num_done += 1
            report(num_done * sampling.max_new_tokens)


def _engine_config(rollouts: list["Rollout"], sampling: "Sampling") -> ContinuousBatchingConfig:
    """A KV cache for one batch of the longest requests. Left alone, the engine would take nearly all free memory."""
    longest = max(len(rollout.prompt_ids) for rollout in rollouts) + sampling.max_new_tokens
    batch_size = min(sampling.batch_size, len(rollouts))
    names = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    page: dict[str, Any] = {"page_size" if "page_size" in names else "block_size": _PAGE_SIZE}  # renamed after 5.17
    return ContinuousBatchingConfig(
        **page,
        num_blocks=2 * batch_size * -(-longest // _PAGE_SIZE) + 1,  # twice, to leave room for cached prefixes
        max_batch_tokens=max(_STEP_TOKENS, batch_size),
        max_requests_per_batch=batch_size,
        return_logprobs=True,
        seed=sampling.seed,
    )
