"""The part in verl's driver: the run's life, plans for the workers, rewards and metrics. It fetches no routing."""

import logging
import time
from dataclasses import replace
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager

from routelake.errors import InputError, RouteLakeError
from routelake.lake.run import Run
from routelake.models.config import read_shape
from routelake.models.patches import Wrapper, wrap
from routelake.train.integrations.job.life import Job
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.verl import agents, configuration, internals, servers, workers
from routelake.train.integrations.verl.samples import KEYS, SAMPLES, Sample, with_plans

logger = logging.getLogger("routelake.train")


def turn_on(trainer: Any, option: Any) -> None:
    """For a trainer that has just been made, and has started no worker."""
    config = trainer.config
    given = OmegaConf.to_container(option, resolve=True) if OmegaConf.is_config(option) else option
    settings = Settings.read(given, default_run=config.trainer.experiment_name)
    internals.check("driver")
    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    configuration.check(config, model.hf_config, settings)
    servers.check(config.actor_rollout_ref.rollout.name)
    trainer.routelake = Driver(trainer, Job(settings, read_shape(model.hf_config), model.path))
    configuration.amend(config, settings)


def send_plans(batch: Any, run: Run, settings: Settings, tally: Tally) -> list[Sample]:
    """Take the keys of a `KVBatchMeta` from the queue, and put their plans there."""
    rows = zip(batch.keys, _keys_of(batch.keys, batch.partition_id), batch.tags, strict=True)
    samples = [Sample.read(*row) for row in rows]
    samples = with_plans(run, samples, settings, tally)
    fields = TensorDict({SAMPLES: NonTensorStack(*(each.pack() for each in samples))}, batch_size=len(samples))
    tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)
    if batch.fields is not None:
        batch.fields = [*batch.fields, SAMPLES]
    return samples


def _keys_of(names: list[str], partition: str) -> list[str | None]:
    """The checkpoint of a job without routelake has trajectories with none. The queue gives only what all have."""
    found = tq.kv_batch_get(keys=names, partition_id=partition, select_fields=[KEYS])
    if KEYS in found:
        return list(found[KEYS])
    return [None] if len(names) == 1 else [keys for name in names for keys in _keys_of([name], partition)]


class Driver:
    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._job, self._settings = trainer, job, job.settings
        self._agents: list[Any] = []
        self._flushes: list[Any] = []
        self._tally = Tally()
        wrap(trainer, "init", self._init)
        wrap(trainer, "fit", self._fit)
        wrap(trainer, "step", self._step)
        wrap(trainer, "on_sample_end", self._on_sample_end)
        internals.after_balancing(trainer, self._prepare)
        internals.wrap_saving(trainer, self._save)

    def _init(self, init: Wrapper) -> None:
        init()
        _call(self._trainer.actor_rollout_wg.workers, workers.install, self._settings, self._job.run.shape)

    def _fit(self, fit: Wrapper, agent_loop_manager: Any) -> Any:
        if configuration.only_evaluates(self._trainer.config):  # it must not rewind the run that it evaluates
            return fit(agent_loop_manager)
        self._agents = getattr(agent_loop_manager, "agent_loop_workers", [])
        if not self._agents:
            raise InputError(
                "routelake cannot run with actor_rollout_ref.rollout.agent.agent_loop_manager_class="
                f"{type(agent_loop_manager).__name__}: it has no agent_loop_workers, which is where requests are tagged"
            )
        with self._job.running(self._trainer.global_steps + 1) as attempt:
            self._run = self._job.rollouts(attempt)
            _call(self._agents, agents.install, attempt, self._run.rollup_labels)
            result = fit(agent_loop_manager)
            self._commit()  # an asynchronous job has generated more than it trained on
            return result

    def _step(self, step: Wrapper, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        batch = step(metrics, *args, **kwargs)
        tally = Tally.of_workers(_call(self._trainer.actor_rollout_wg.workers, workers.take_tally)) + self._tally
        self._tally = Tally()
        self._annotate()
        metrics.update(self._job.log(self._trainer.global_steps, tally))
        return batch

    def _on_sample_end(self, original: Wrapper) -> None:
        self._begin_flush()  # it goes on while verl puts the engines to sleep
        original()

    def _prepare(self, batch: Any) -> None:
        waited = self._await_flush()
        self._tally.wait_seconds += waited
        settings = replace(self._settings, timeout=max(self._settings.timeout - waited, 0))
        samples = send_plans(batch, self._run, settings, self._tally)
        if self._trainer.get_reward_handles() is None:  # the driver has just run a reward model itself
            scores = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=["rm_scores"])
            for sample, score in zip(samples, scores["rm_scores"].unbind(), strict=True):
                if sample.key is not None:
                    self._job.annotate(sample.key, reward=float(score.sum()))

    def _save(self, save: Wrapper) -> None:
        """An asynchronous job's checkpoint holds trajectories, whose routing and rewards must last as well."""
        save()
        self._commit()

    def _commit(self) -> None:
        self._begin_flush()
        self._annotate()
        self._await_flush()

    def _annotate(self) -> None:
        for rewards in _call(self._agents, agents.take_rewards):
            for key, reward in rewards.items():
                self._job.annotate(key, reward=reward)

    def _begin_flush(self) -> None:
        managers = [each for each in vars(self._trainer).values() if isinstance(each, LLMServerManager)]
        self._flushes = [server.flush_routing.remote() for manager in managers for server in manager.server_handles]

    def _await_flush(self) -> float:
        """The seconds that it took. Whether a failure matters shows when the requests are looked for."""
        flushes, self._flushes, started = self._flushes, [], time.perf_counter()
        try:
            ray.get(flushes, timeout=self._settings.timeout)
        except (RouteLakeError, TimeoutError) as error:
            logger.warning("an engine has not committed its routing: %s", error)
        return time.perf_counter() - started


def _call(actors: list[Any], function: Wrapper, *args: Any) -> list[Any]:
    """Run `function(actor, *args)` inside each of Ray's actors."""
    return list(ray.get([actor.__ray_call__.remote(function, *args) for actor in actors]))
