"""Steering the recording of an engine that was started with routelake's option, from the process that holds it."""

import importlib
from typing import Any

from routelake import validation
from routelake.capture.engines.serving.metrics import total
from routelake.errors import InputError

_ENGINES = ("vllm", "sglang")


class Control:
    """Made by `control`. Each method has a twin for event loops, which is all that an `AsyncLLM` can answer."""

    def __init__(self, engine: Any) -> None:
        packages = [base.__module__.partition(".")[0] for base in type(engine).__mro__]
        if (package := next((package for package in packages if package in _ENGINES), None)) is None:
            raise InputError(f"control takes an engine of vLLM or SGLang, not a {type(engine).__name__}")
        self._engine = engine
        self._calls = importlib.import_module(f"{__package__}.{package}.control")

    def set_policy_version(self, version: int | None) -> None:
        """Rows computed from now on carry this version."""
        self._calls.call(self._engine, "policy_version", _checked(version))

    def suspend(self) -> None:
        """Stop recording. Requests that end before `resume` are not stored."""
        self._calls.call(self._engine, "suspend")

    def resume(self) -> None:
        self._calls.call(self._engine, "resume")

    def flush(self) -> dict[str, float]:
        """Commit every request whose reply has been given, and return `stats`."""
        return total(self._calls.call(self._engine, "flush"))

    def stats(self) -> dict[str, float]:
        """The figures that the engine's /metrics shows."""
        return total(self._calls.call(self._engine, "stats"))

    async def aset_policy_version(self, version: int | None) -> None:
        await self._calls.acall(self._engine, "policy_version", _checked(version))

    async def asuspend(self) -> None:
        await self._calls.acall(self._engine, "suspend")

    async def aresume(self) -> None:
        await self._calls.acall(self._engine, "resume")

    async def aflush(self) -> dict[str, float]:
        return total(await self._calls.acall(self._engine, "flush"))

    async def astats(self) -> dict[str, float]:
        return total(await self._calls.acall(self._engine, "stats"))


def control(engine: Any) -> Control:
    """For vLLM's `LLM` or `AsyncLLM`, or SGLang's `Engine`."""
    return Control(engine)


def _checked(version: int | None) -> int | None:
    return None if version is None else validation.whole_number("the policy version", version)
