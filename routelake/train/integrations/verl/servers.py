"""verl's rollout servers, with the engine's plugin turned on."""

import json
import os
from functools import partial
from typing import Any

import ray
from verl.workers.rollout.replica import get_rollout_replica_class

from routelake.capture.engines.control import control
from routelake.errors import InputError
from routelake.train.integrations.verl import internals
from routelake.train.integrations.verl.configuration import ENGINE_OPTION


def check(engine: str) -> None:
    """The releases of an engine that routelake records may be newer than those that verl can drive."""
    try:
        get_rollout_replica_class(engine)
    except ImportError as error:
        raise InputError(
            f"routelake cannot run with actor_rollout_ref.rollout.name={engine}: "
            f"this verl does not work with the release of it that is installed ({error})"
        ) from error
    internals.check(engine)


def record(manager: Any) -> None:
    """Make the replicas of a new `LLMServerManager` record. Reward models and teachers have other managers."""
    if ENGINE_OPTION not in manager.rollout_config.engine_kwargs:
        raise InputError(
            "routelake runs only in verl's default trainer: verl.trainer.main_ppo with trainer.use_v1=True"
        )
    manager.rollout_replica_class = partial(_replica, manager.rollout_replica_class)


def _replica(replica_class: Any, **arguments: Any) -> Any:
    replica = replica_class(**arguments)
    server_class = replica.server_class.__ray_actor_class__
    replica.server_class = ray.remote(type(server_class.__name__, (Recording, server_class), {}))
    return replica


class Recording:
    """Stands before verl's server for vLLM or for SGLang."""

    config: Any

    async def launch_server(self, *args: Any, **kwargs: Any) -> Any:
        keywords = self.config.engine_kwargs
        option = dict(keywords[ENGINE_OPTION])
        if self.config.name == "vllm":
            vllm = keywords["vllm"] = dict(keywords.get("vllm") or {})
            theirs = vllm.get("additional_config") or {}
            theirs = json.loads(theirs) if isinstance(theirs, str) else theirs
            vllm["additional_config"] = {**theirs, "routelake": option}
        else:
            os.environ.update(ROUTELAKE_LAKE=option["lake"], ROUTELAKE_RUN=option["run"])
            os.environ["ROUTELAKE_OPTIONS"] = json.dumps(option)
        return await super().launch_server(*args, **kwargs)  # type: ignore[misc]

    async def set_global_steps(self, global_steps: int) -> None:
        """verl calls it after each update of the weights, before generation goes on."""
        await super().set_global_steps(global_steps)  # type: ignore[misc]
        if (engine := internals.engine_of(self)) is not None:
            await control(engine).aset_policy_version(global_steps)

    async def flush_routing(self) -> None:
        await control(internals.engine_of(self)).aflush()
