"""The part in verl's training workers: each fetches its own share of a batch, and hands it to its engine."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from verl.utils import tensordict_utils

from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.models.patches import Wrapper, wrap, wrapped
from routelake.train.data.resizing import blank, resized
from routelake.train.integrations.job import fetching
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.verl import internals
from routelake.train.integrations.verl.fsdp import FsdpReplay
from routelake.train.integrations.verl.megatron import MegatronReplay
from routelake.train.integrations.verl.samples import SAMPLES, Sample


class EngineReplay(Protocol):
    def over(self, data: Any, routings: list[Routing], tally: Tally | None) -> AbstractContextManager[None]:
        """Inside the block, the engine's passes over `data` take the routing of its rows."""

    def skip(self, data: Any) -> None:
        """The next pass over `data` routes natively."""


def install(process: Any, settings: Settings, shape: ModelShape) -> None:
    process.routelake = Worker(internals.actor_of(process), settings, shape)


def take_tally(process: Any) -> Tally:
    tally: Tally = process.routelake.tally
    process.routelake.tally = Tally()
    return tally


class Worker:
    """Wraps the policy's `TrainingWorker`. The reference and the critic have others, and so route natively."""

    def __init__(self, actor: Any, settings: Settings, shape: ModelShape) -> None:
        self.tally = Tally()
        self._actor, self._settings, self._shape = actor, settings, shape
        # Several ranks may hold the same samples, and one speaks for them.
        self._speaks = actor.engine.is_mp_src_rank_with_outputs()
        replay_class = MegatronReplay if actor.engine_config.strategy == "megatron" else FsdpReplay
        self._replay: EngineReplay = replay_class(actor.engine, shape, settings.replays)
        self._held: dict[bytes, Routing] = {}  # by packed sample, from the old-logprob pass to the update
        wrap(actor, "infer_batch", self._infer)
        wrap(actor, "train_mini_batch", self._train)

    def _infer(self, infer: Wrapper, data: Any) -> Any:
        if tensordict_utils.get(data, "no_lora_adapter", False):  # under LoRA, the policy stands in for the reference
            self._replay.skip(data)
            return infer(data)
        with self._replayed(data) as first:
            output = infer(data)
        if first and self._speaks:
            self._compare(output["log_probs"], data)
        return output

    def _train(self, train: Wrapper, data: Any) -> Any:
        try:
            with self._replayed(data) as first:
                if not (first and self._speaks):
                    return train(data)
                with wrapped(self._actor, "loss_fn", self._loss):  # verl's bypass mode has no old-logprob pass
                    return train(data)
        finally:
            self._held = {}

    @contextmanager
    def _replayed(self, data: Any) -> Iterator[bool]:
        """Yields whether this is the first pass over these samples, which is the one that is counted."""
        packed = list(data[SAMPLES])
        if first := not self._held.keys() >= set(packed):
            self._held = {}  # before the next are fetched
            self._held = dict(zip(packed, self._fetch(list(map(pickle.loads, packed)), data), strict=True))
        with self._replay.over(data, [self._held[each] for each in packed], self.tally if first else None):
            yield first

    def _fetch(self, samples: list[Sample], data: Any) -> list[Routing]:
        """Each has the length of its row. A padding sample has no tokens that we know."""
        sequences = [row.numpy() for row in data["input_ids"].cpu().unbind()]
        real = [(sample, tokens) for sample, tokens in zip(samples, sequences, strict=True) if not sample.padding]
        tally = Tally()
        found = fetching.fetch_fitted(
            [sample.plan for sample, _ in real],
            [sample.key or sample.name for sample, _ in real],
            [
                tokens[: sample.num_tokens] for sample, tokens in real
            ],  # no engine ran what follows, so it is not missing
            self._shape,
            self._settings,
            tally,
        )
        self.tally += tally if self._speaks else Tally(wait_seconds=tally.wait_seconds)
        fitted = iter(fetching.fit(routing, tokens) for routing, (_, tokens) in zip(found, real, strict=True))
        return [
            resized(blank(sample.name, self._shape), len(tokens)) if sample.padding else next(fitted)
            for sample, tokens in zip(samples, sequences, strict=True)
        ]

    def _loss(self, loss: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        if "log_probs" in kwargs.get("model_output", ()):
            self._compare(kwargs["model_output"]["log_probs"], kwargs["data"])
        return loss(*args, **kwargs)

    def _compare(self, logprobs: torch.Tensor, data: Any) -> None:
        """`logprobs` has, at each position of each whole sequence, that of the next token."""
        if "rollout_log_probs" not in data:
            return
        train, masks = [], []
        rows = zip(logprobs.detach().unbind(), data["response_mask"].unbind(), data[SAMPLES], strict=True)
        for row, mask, packed in rows:
            prompt_tokens = len(row) - len(mask)
            train.append(row[prompt_tokens - 1 : -1])
            # A token that the loop appended has a made-up logprob.
            sampled = torch.arange(len(mask), device=mask.device) < pickle.loads(packed).num_tokens - prompt_tokens
            masks.append(mask * sampled)
        self.tally.add_logprobs(torch.cat(train), torch.cat(data["rollout_log_probs"].unbind()), torch.cat(masks))
