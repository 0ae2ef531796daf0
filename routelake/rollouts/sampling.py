"""Sampling rollouts from a transformers model into a run, for `record` and `demo`."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from routelake.errors import InputError, NotFoundError, needs_extra
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.lake.write.writer import Writer
from routelake.rollouts.prompts import Prompt, labels_with_few_values

with needs_extra("transformers"):
    import torch
    from transformers import StoppingCriteriaList

    from routelake.capture import model_shape, ranks_slots, record_generate


@dataclass(frozen=True)
class Sampling:
    samples: int
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    batch_size: int = 16
    seed: int | None = None
    step: int | None = None
    policy_version: int | None = None
    chat: bool = True

    def generation_options(self) -> dict[str, Any]:
        if not self.temperature:
            return {"max_new_tokens": self.max_new_tokens, "do_sample": False}
        drawing = {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p, "top_k": 0}
        return {"max_new_tokens": self.max_new_tokens, **drawing}


@dataclass(frozen=True)
class Rollout:
    """One sample to draw."""

    request_id: str
    group: str
    prompt_ids: list[int]
    labels: dict[str, str]


def open_run(
    lake: Lake, name: str, model: Any, model_name: str, prompts: Sequence[Prompt], note: Callable[[str], None]
) -> Run:
    shape, rollup_labels = model_shape(model), labels_with_few_values(prompts)
    try:
        existing = lake.run(name)
    except NotFoundError:
        return lake.create_run(name, shape, model=model_name, ranked=ranks_slots(model), rollup_labels=rollup_labels)
    run = lake.create_run(name, shape)
    if existing.model not in (None, model_name):
        note(f"Run {name!r} was begun with the model {existing.model}, and keeps that name.")
    if left_out := sorted(set(rollup_labels) - set(existing.rollup_labels)):
        note(
            f"The labels {left_out} are stored, but not in expert_load: a run's rollup labels are fixed when it begins."
        )
    return run


def record_rollouts(
    run: Run,
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    report: Callable[[int], None],
    continuous: bool = False,
) -> list[str]:
    """Return the request ids, which are new on every call. `report` is told how many tokens have been sampled."""
    call = uuid.uuid4().hex[:8]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    rollouts = []
    for number, prompt in enumerate(prompts):
        ids = _encode(tokenizer, prompt, sampling.chat, f"prompt {number + 1}")
        if limit and len(ids) >= limit:
            raise InputError(f"prompt {number + 1} has {len(ids)} tokens, and the model takes {limit} with its reply")
        group = f"{call}-p{number}"
        rollouts += [Rollout(f"{group}-s{n}", group, ids, dict(prompt.labels)) for n in range(sampling.samples)]
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
    with run.writer(source="transformers") as writer:
        if continuous:
            from routelake.rollouts.continuous import generate_continuously  # it needs a newer transformers

            generate_continuously(model, writer, rollouts, sampling, report)
        else:
            _generate(model, tokenizer, writer, rollouts, sampling, report)
    return [rollout.request_id for rollout in rollouts]


def _encode(tokenizer: Any, prompt: Prompt, chat: bool, where: str) -> list[int]:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses {where}: {error}") from error
    elif isinstance(prompt.content, str):
        ids = tokenizer(prompt.content)["input_ids"]
    else:
        raise InputError(f"{where} is a chat, but no chat template is in use")
    if not ids:
        raise InputError(f"{where} has no tokens")
    return list(ids)


def _generate(
    model: Any,
    tokenizer: Any,
    writer: Writer,
    rollouts: list[Rollout],
    sampling: Sampling,
    report: Callable[[int], None],
) -> None:
    """Padded batches through `generate`, with prompts of like length together."""
    rollouts = sorted(rollouts, key=lambda rollout: len(rollout.prompt_ids))
    done = 0

    def count_tokens(input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal done
        done += len(input_ids)
        report(done)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    with record_generate(model, writer) as recording:
        for first in range(0, len(rollouts), sampling.batch_size):
            batch = rollouts[first : first + sampling.batch_size]
            inputs = tokenizer.pad({"input_ids": [rollout.prompt_ids for rollout in batch]}, return_tensors="pt")
            recording.generate(
                **inputs.to(model.device),
                **sampling.generation_options(),
                pad_token_id=tokenizer.pad_token_id,
                stopping_criteria=StoppingCriteriaList([count_tokens]),
                request_ids=[rollout.request_id for rollout in batch],
                groups=[rollout.group for rollout in batch],
                labels=[rollout.labels for rollout in batch],
                step=sampling.step,
                policy_version=sampling.policy_version,
            )
            done = (first + len(batch)) * sampling.max_new_tokens
            report(done)
