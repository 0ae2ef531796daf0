"""What routelake does at each of a `GRPOTrainer`'s steps."""

import logging
import math
import numbers
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback

from routelake.errors import IncompleteError, InputError, StorageError
from routelake.lake.routing import Routing
from routelake.models.moe import model_shape
from routelake.models.patches import Wrapper
from routelake.train.data.batch import Batch
from routelake.train.data.collation import collate
from routelake.train.integrations.job.fetching import fetch_fitted, locate
from routelake.train.integrations.job.labels import labels_of
from routelake.train.integrations.job.life import Job, QuietStack
from routelake.train.integrations.job.metrics import PREFIX, Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.trl import internals
from routelake.train.integrations.trl.engines import engine_of
from routelake.train.integrations.trl.rollouts import Rollouts
from routelake.train.replaying.measure import measure
from routelake.train.replaying.replay import replay

logger = logging.getLogger("routelake.train")

_ROWS = "routelake_rows"  # each row's routing in TRL's batch, which it shuffles and splits


@dataclass
class _Fetch:
    """The routing of this process's part of a generated batch, on its way."""

    keys: list[str]
    future: Future[tuple[list[Routing], Tally]]
    awaited: bool = False


class Training(TrainerCallback):
    """A step has the number under which TRL logs it, from 1. The policy version counts the updates so far."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._job = Job(settings, model_shape(trainer.model), getattr(trainer.model, "name_or_path", None))
        self._engine = engine_of(trainer, settings)
        self._first = trainer.accelerator.is_main_process
        self.stack = QuietStack()  # it ends with the training
        self._fetcher: ThreadPoolExecutor | None = None  # while it trains
        self._launch, self._attempt, self._num_batches = "", 0, 0
        self._tally = Tally()
        self._rewards: list[float] = []
        self._rollouts: Rollouts | None = None  # while a batch is generated
        self._fetch: _Fetch | None = None  # from then until it is scored
        self._inputs: dict[str, Any] | None = None  # while their loss is worked out
        self._has_run = False  # the policy, on those
        internals.step_into(trainer, self)

    # transformers' callbacks

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.stack.close()  # transformers begins again if it has to shrink the batch
        self._tally, self._rewards = Tally(), []
        attempt = self.stack.enter_context(self._job.running(state.global_step + 1)) if self._first else 0
        # A job that died before its first commit leaves nothing to rewind, so each start has names of its own.
        self._launch, self._attempt = broadcast_object_list([uuid.uuid4().hex[:8], attempt])
        self._run = self._job.rollouts(self._attempt)
        self._engine.open(self._job.run, self.stack)
        self._fetcher = self.stack.enter_context(ThreadPoolExecutor(1, "routelake-fetch"))
        self.stack.callback(setattr, self, "_fetcher", None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tally, self._tally = Tally.of_workers(gather_object([self._tally])), Tally()
        rewards, self._rewards = self._rewards, []
        internals.add_metrics(self._trainer, tally.metrics())
        if self._first:
            self._job.log(state.global_step, tally, **({"reward": sum(rewards) / len(rewards)} if rewards else {}))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """The trainer's other figures. Those that are stored for each step are not replaced by their means."""
        if self._first and self._fetcher is not None:
            figures = {name: float(value) for name, value in logs.items() if isinstance(value, numbers.Real)}
            others = {name: value for name, value in figures.items() if name != "reward" and PREFIX not in name}
            self._job.log(state.global_step, None, **others)

    # TRL's own steps, as `internals.STEPS` names them. Evaluation passes through.

    def make_batch(self, original: Wrapper, inputs: Sequence[Any]) -> Any:
        trainer = self._trainer
        if not trainer.model.training:
            return original(inputs)
        if self._fetcher is None:
            raise InputError("routelake records rollouts only inside trainer.train()")
        self._num_batches += 1
        prefix = f"{trainer.state.global_step + 1}-{self._launch}-{self._num_batches}"
        first_row = trainer.accelerator.process_index * len(inputs)
        labels = [labels_of(row, self._run.rollup_labels) for row in inputs]
        self._rollouts = Rollouts(prefix, first_row, trainer.num_generations, bool(trainer.tools), labels)
        try:
            return original(inputs) | {_ROWS: self._fetch and self._await(self._fetch)}
        finally:
            self._rollouts = self._fetch = None

    def generate_turn(self, original: Wrapper, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rollouts is None:
            return original(prompt_ids, *args, **kwargs)
        version = self._trainer.state.global_step
        common = {"step": version + 1, "attempt": self._attempt}
        with self._engine.recording([turn.tags() | common for turn in self._rollouts.begin_turn(prompt_ids)], version):
            output = original(prompt_ids, *args, **kwargs)
        self._rollouts.end_turn(output[0])
        return output

    def generate(self, original: Wrapper, prompts: Any) -> Any:
        """The routing is committed and fetched while TRL works out the rewards."""
        output = original(prompts)
        if self._rollouts is not None and self._fetcher is not None:
            sequences = [[*prompt, *completion] for prompt, completion in zip(*output[:2], strict=True)]
            keys = self._rollouts.keys(sequences)
            self._engine.begin_flush()
            self._fetch = _Fetch(keys, self._fetcher.submit(self._read, keys, sequences))
        return output

    def reward(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        by_function = original(*args, **kwargs)  # [all processes' rows, functions]
        if self._fetch is not None:
            keys = gather_object(self._fetch.keys)
            if self._first:
                self._annotate(keys, by_function.tolist())
        return by_function

    def loss(self, original: Wrapper, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not self._trainer.model.training:
            return original(model, inputs, *args, **kwargs)
        if inputs.get(_ROWS) is None:
            raise InputError("this batch has lost its routing: a subclass must keep every key of TRL's batch")
        self._inputs, self._has_run = inputs, False
        try:
            loss = original(model, inputs, *args, **kwargs)
        finally:
            self._inputs = None
        if not self._has_run:
            raise InputError(
                f"this loss took no routing: a subclass must run the policy by {internals.STEPS['logprobs'][0]}"
            )
        return loss

    def logprobs(self, original: Wrapper, model: Any, input_ids: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        """For the update, and before it for the old policy, which has nothing to measure."""
        inputs, replays = self._inputs, self._settings.replays
        is_policy = not internals.is_reference(self._trainer, model)
        if is_policy and inputs is not None:
            routings, self._has_run = inputs[_ROWS], True
        elif is_policy and replays and self._fetch is not None:
            routings = self._await(self._fetch)
        else:
            return original(model, input_ids, mask, *args, **kwargs)
        done: list[tuple[Batch, Any]] = []

        def forward(**given: Any) -> Any:
            """TRL goes through the rows in order, some at a time."""
            first = sum(len(batch.lengths) for batch, _ in done)
            batch = collate(routings[first : first + len(given["input_ids"])], like=given["attention_mask"])
            with (replay if replays else measure)(model, batch) as state:
                output = model(**given)
            done.append((batch, state))
            return output

        output = original(forward, input_ids, mask, *args, **kwargs)
        if inputs is not None:
            for batch, state in done:
                self._tally.add_routing(batch, state.report(), replays)
            self._count_logprobs(output[0], inputs, [batch for batch, _ in done])
        return output

    def _read(self, keys: list[str], sequences: list[list[int]]) -> tuple[list[Routing], Tally]:
        settings, run, tally, started = self._settings, self._run, Tally(), time.monotonic()
        try:
            self._engine.flush()
        except StorageError as error:  # the writer goes on trying
            logger.warning("the rollouts' routing is not committed yet: %s", error)
        rest = replace(settings, timeout=max(settings.timeout - (time.monotonic() - started), 0.001))
        return fetch_fitted(locate(run, keys, rest, tally), keys, sequences, run.shape, settings, tally), tally

    def _await(self, fetch: _Fetch) -> list[Routing]:
        """All processes stop if one must. Those that went on would wait for it in their next collective."""
        if not fetch.awaited:
            started = time.perf_counter()
            error = fetch.future.exception()
            waited, fetch.awaited = time.perf_counter() - started, True
            causes = gather_object([error and str(error)])
            self._tally += replace(fetch.future.result()[1], wait_seconds=waited)
            for number, cause in enumerate(causes):
                if cause is not None:
                    raise IncompleteError(f"process {number} has stopped: {cause}")
        return fetch.future.result()[0]

    def _count_logprobs(self, own: torch.Tensor, inputs: dict[str, Any], batches: list[Batch]) -> None:
        if (rollout := internals.vllm_logprobs(inputs)) is None:
            rollout = torch.cat([batch.logprobs[:, -own.shape[1] :] for batch in batches])
        self._tally.add_logprobs(own, rollout, internals.sampled_mask(inputs))

    def _annotate(self, keys: list[str], by_function: list[list[float]]) -> None:
        """A function that returned None has NaN. The reward is the others' weighted sum, as TRL logs it."""
        functions = list(zip(self._trainer.reward_func_names, self._trainer.reward_weights.tolist(), strict=True))
        for key, row in zip(keys, by_function, strict=True):
            known = [(*each, value) for each, value in zip(functions, row, strict=True) if not math.isnan(value)]
            if known:
                self._rewards.append(sum(weight * value for _, weight, value in known))
                parts = {f"reward/{name}": value for name, _, value in known if len(functions) > 1}
                self._job.annotate(key, reward=self._rewards[-1], **parts)
