"""TRL's `GRPOTrainer`, with one more argument."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trl

from routelake.errors import InputError
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.trl import internals
from routelake.train.integrations.trl.checkpoints import WholeCheckpoints
from routelake.train.integrations.trl.training import Training

_DEFAULT_LAKE = "_routelake"  # in `output_dir`. transformers pushes no folder to the Hub whose name begins so.


class GRPOTrainer(WholeCheckpoints):
    """It records its rollouts' routing, and replays it. `routelake` is the lake's URL, or a mapping of settings.

    The lake is a folder in `output_dir` unless one is given. The run is named after `run_name`, or else `output_dir`.
    """

    def __init__(
        self, *args: Any, routelake: str | os.PathLike[str] | Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        internals.check()
        given = dict(zip(inspect.signature(trl.GRPOTrainer).parameters, args, strict=False)) | kwargs
        _refuse_unsupported(given)
        if (config := given.get("args")) is not None and config.use_vllm:
            settings = _settings(routelake, config)
            with internals.starting_vllm_with(settings.engine_option()):
                super().__init__(*args, **kwargs)
        else:
            super().__init__(*args, **kwargs)
            settings = _settings(routelake, self.args)
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("routelake cannot replay with prompt learning, whose virtual tokens have no routing")
        self._routelake = Training(self, settings)
        self.add_callback(self._routelake)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._routelake.stack:
            return super().train(*args, **kwargs)


def _settings(given: Any, config: Any) -> Settings:
    folder = Path(config.output_dir).absolute()
    if given is None or isinstance(given, Mapping):
        given = {**(given or {}), "lake": (given or {}).get("lake", folder / _DEFAULT_LAKE)}
    return Settings.read(given, config.run_name or folder.name)


def _refuse_unsupported(given: dict[str, Any]) -> None:
    config = given.get("args")
    unsupported = {
        "rollout_func, whose requests it cannot name": given.get("rollout_func") is not None,
        "use_transformers_continuous_batching": config is not None
        and config.use_transformers_continuous_batching
        and not config.use_vllm,
    }
    for setting, in_use in unsupported.items():
        if in_use:
            raise InputError(f"routelake cannot replay in TRL with {setting}")
