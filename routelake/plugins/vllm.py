"""vLLM's entry point, in the group `vllm.general_plugins`."""

from functools import wraps
from typing import Any

OPTION = "routelake"  # in `additional_config`


def register() -> None:
    """Watch for our option in each engine's arguments. vLLM has no hook that shows a plugin the configuration."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        if isinstance(config.additional_config, dict) and config.additional_config.get(OPTION) is not None:
            from routelake.capture.engines.vllm.startup import turn_on

            turn_on(config)
        return config

    EngineArgs.create_engine_config = create_engine_config
