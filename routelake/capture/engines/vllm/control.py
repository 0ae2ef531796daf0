"""`capture.control` for an `LLM`, an `LLMEngine` or an `AsyncLLM`."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from typing import Any

from routelake.errors import InputError, StorageError

_FIRST_POLL, _MAX_POLL = 0.005, 0.02  # seconds


def call(engine: Any, action: str, value: int | None = None) -> list[dict[str, float]]:
    front_end, argument, pauses = _front_end(engine), _argument(action, value), _pauses()
    if hasattr(engine, "output_handler"):
        raise InputError(f"an AsyncLLM answers on its event loop: await the method for {action} that begins with 'a'")
    while (stats := _stats(front_end, front_end.control(action, argument))) is None:
        time.sleep(next(pauses))
    return stats


async def acall(engine: Any, action: str, value: int | None = None) -> list[dict[str, float]]:
    if not hasattr(engine, "output_handler"):
        return call(engine, action, value)
    front_end, argument, pauses = _front_end(engine), _argument(action, value), _pauses()
    while (stats := _stats(front_end, await front_end.acontrol(action, argument))) is None:
        await asyncio.sleep(next(pauses))
    return stats


def _front_end(engine: Any) -> Any:
    if (front_end := getattr(getattr(engine, "llm_engine", engine), "routelake", None)) is None:
        raise InputError(f"this {type(engine).__name__} was not started with routelake in its additional_config")
    return front_end


def _argument(action: str, value: int | None) -> Any:
    return uuid.uuid4().hex if action == "flush" else value


def _pauses() -> Iterator[float]:
    pause = _FIRST_POLL
    while True:
        yield pause
        pause = min(1.3 * pause, _MAX_POLL)


def _stats(front_end: Any, answers: list[dict[str, Any]]) -> list[dict[str, float]] | None:
    """None while a flush goes on."""
    if errors := [answer["error"] for answer in answers if "error" in answer]:
        raise StorageError(errors[0])
    if any("pending" in answer for answer in answers):
        return None
    return [answer.get("stats", {}) for answer in answers] + [{"errors": front_end.guard.num_errors}]
