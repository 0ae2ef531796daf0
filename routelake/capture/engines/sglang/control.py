"""The front end's side of set_policy_version, suspend, resume, flush and stats."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

from routelake import validation
from routelake.errors import InputError, StorageError

ACTIONS = ("policy_version", "suspend", "resume", "flush", "stats")

# An idle scheduler may sleep until its next message, and it must be awake to send its answer.
WAKE = "wake"
_WAKE_SECONDS = 0.05

Stats = dict[str, float]


class Controller:
    """Asks every storing rank, through the socket that carries the requests, and so after all that were sent before.

    `send(ticket, action, value)` reaches all `num_ranks`, and each answers with `receive`.
    """

    def __init__(self, send: Callable[[str, str, int | None], object], num_ranks: int) -> None:
        self.closed = False
        self._send, self._num_ranks = send, num_ranks
        self._answers: dict[str, asyncio.Queue[tuple[int, Stats, str | None]]] = {}

    async def ask(self, action: str, value: Any = None) -> list[Stats]:
        if action not in ACTIONS:
            raise InputError(f"the action must be one of {', '.join(ACTIONS)}, not {action!r}")
        if value is not None:
            value = validation.whole_number("the policy version", value)
        ticket, answers = uuid.uuid4().hex, list[tuple[int, Stats, str | None]]()
        queue = self._answers[ticket] = asyncio.Queue()
        try:
            while len(answers) < self._num_ranks:
                if self.closed:
                    raise InputError("the engine has been shut down")
                if queue.empty():
                    self._send(ticket, action, value)
                    action = WAKE
                try:
                    async with asyncio.timeout(_WAKE_SECONDS):
                        answers.append(await queue.get())
                except TimeoutError:
                    pass
        finally:
            del self._answers[ticket]
        answers.sort(key=lambda answer: answer[0])
        if errors := [error for _, _, error in answers if error is not None]:
            raise StorageError("; ".join(dict.fromkeys(errors)))
        return [stats for _, stats, _ in answers]

    def receive(self, ticket: str, rank: int, stats: Stats, error: str | None) -> None:
        if ticket in self._answers:  # or its caller has gone
            self._answers[ticket].put_nowait((rank, stats, error))


def call(engine: Any, action: str, value: int | None = None) -> list[Stats]:
    """Each storing rank's stats after the action. `engine` is an `sglang.Engine`, or its tokenizer manager."""
    controller, loop = _find(engine)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise InputError("this call would block a running event loop: use its asynchronous form, such as aflush")
    if loop is None:
        raise InputError("this tokenizer manager has no event loop yet: use the asynchronous form, such as aflush")
    if loop.is_running():
        return asyncio.run_coroutine_threadsafe(controller.ask(action, value), loop).result()
    return loop.run_until_complete(controller.ask(action, value))


async def acall(engine: Any, action: str, value: int | None = None) -> list[Stats]:
    controller, loop = _find(engine, asyncio.get_running_loop())
    if loop is asyncio.get_running_loop():
        return await controller.ask(action, value)
    return await asyncio.to_thread(call, engine, action, value)


def _find(
    engine: Any, running: asyncio.AbstractEventLoop | None = None
) -> tuple[Controller, asyncio.AbstractEventLoop | None]:
    """The controller, and the loop on which SGLang reads its schedulers' answers: the first that it is used from."""
    manager = getattr(engine, "tokenizer_manager", engine)
    front = getattr(manager, "routelake", None)
    if front is None:
        raise InputError("this engine does not record: set ROUTELAKE_LAKE and ROUTELAKE_RUN before it starts")
    return front.controller, manager.event_loop or running or getattr(engine, "loop", None)
