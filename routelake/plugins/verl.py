"""verl's entry point, in the group `verl.plugins`. docs/verl.md says how to turn it on.

verl only imports it, in every process, and long before it has a configuration or has imported its trainers.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OPTION = "routelake"  # at the top of verl's configuration


class AfterImport:
    """Calls `action` with a module, once something else has imported it."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self._action(module)


def _watch(name: str, action: Callable[[Any], None], module: ModuleType) -> None:
    """Call `action` with each new object of the class `name` whose configuration has our option."""
    watched = getattr(module, name)
    create = watched.__init__

    @wraps(create)
    def __init__(made: Any, *args: Any, **kwargs: Any) -> None:
        create(made, *args, **kwargs)
        if getattr(made.config, OPTION, None) is not None:
            action(made)

    watched.__init__ = __init__


def _turn_on(trainer: Any) -> None:
    from routelake.train.integrations.verl.driver import turn_on

    turn_on(trainer, trainer.config[OPTION])


def _record(manager: Any) -> None:
    from routelake.train.integrations.verl.servers import record

    record(manager)


AfterImport("verl.trainer.ppo.v1.trainer_base", partial(_watch, "PPOTrainer", _turn_on))
# Every trainer makes one of these, so it is also where the other trainers are refused.
AfterImport("verl.workers.rollout.llm_server", partial(_watch, "LLMServerManager", _record))
