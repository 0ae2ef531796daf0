"""Control calls from a pretended front end to two pretended schedulers, which run only when a message wakes them."""

import asyncio
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from routelake import InputError, StorageError
from routelake.capture.engines.sglang.commands import Commands
from routelake.capture.engines.sglang.control import Controller, acall, call
from routelake.capture.engines.sglang.routes import control_routes


class Rank:
    def __init__(self, number):
        self.recorder = self.recording = self
        self.number, self.version, self.failure = number, None, None
        self.store_answers = threading.Event()
        self.store_answers.set()
        self.commands = Commands(self)

    def in_turn(self, function):
        function()

    def set_version(self, version):
        self.version = version

    def flush(self):
        assert self.store_answers.wait(30)
        if self.failure:
            raise self.failure

    def stats(self):
        return {"requests": self.number + 1}


@pytest.fixture
def engine():
    ranks = [Rank(0), Rank(1)]

    def send(ticket, action, value):
        for rank in reversed(ranks):
            rank.commands.poll()
            rank.commands.take(action, value, partial(controller.receive, ticket, rank.number))

    controller = Controller(send, 2)
    manager = SimpleNamespace(routelake=SimpleNamespace(controller=controller), event_loop=None)
    yield SimpleNamespace(tokenizer_manager=manager, loop=(loop := asyncio.new_event_loop()), ranks=ranks)
    loop.close()


def test_every_rank_acts_and_answers(engine):
    assert call(engine, "policy_version", 3) == [{"requests": 1}, {"requests": 2}]
    assert [rank.version for rank in engine.ranks] == [3, 3]


def test_a_slow_flush_holds_up_no_other_call_and_may_be_cancelled(engine):
    async def scenario():
        engine.ranks[1].store_answers.clear()
        abandoned, flush = (asyncio.create_task(acall(engine, "flush")) for _ in range(2))
        assert len(await acall(engine, "stats")) == 2
        assert not flush.done()
        abandoned.cancel()
        engine.ranks[1].store_answers.set()
        return await flush

    assert len(asyncio.run(scenario())) == 2


def test_a_failed_flush_raises(engine):
    engine.ranks[1].failure = StorageError("the bucket is gone")
    with pytest.raises(StorageError, match="the bucket is gone"):
        call(engine, "flush")


def test_a_blocking_call_in_an_event_loop_is_refused(engine):
    async def scenario():
        call(engine, "flush")

    with pytest.raises(InputError, match="aflush"):
        asyncio.run(scenario())


def test_an_engine_that_does_not_record_says_how_to_turn_it_on():
    with pytest.raises(InputError, match="ROUTELAKE_LAKE"):
        call(SimpleNamespace(tokenizer_manager=object()), "stats")


def test_the_routes_answer_with_the_total_or_the_cause(engine):
    client = TestClient(Starlette(routes=control_routes(engine.tokenizer_manager.routelake.controller)))
    assert client.get("/routelake/stats").json()["requests"] == 3
    for body in ('{"version": 1.5}', '{"version": true}', '{"version": 1, "x": 2}', "[1]", "{"):
        assert client.post("/routelake/policy_version", content=body).status_code == 400
    engine.ranks[0].failure = StorageError("the bucket is gone")
    reply = client.post("/routelake/flush")
    assert (reply.status_code, reply.json()) == (503, {"error": "the bucket is gone"})
