import asyncio
import json
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest

from routelake import StorageError, Writer
from routelake.ingest import RoutingMiddleware, astore_reply
from tests.ingest.http.servers import Engine, serve
from tests.ingest.samples import UUID, Sample, numpy_reads, real, real_bytes

CHAT = "/v1/chat/completions"


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def ask(run, reply, path=CHAT, headers=None, request=None, **options):
    async def post():
        engine = reply if isinstance(reply, Engine) else Engine(json.dumps(reply).encode())
        async with client_of(RoutingMiddleware(engine.app, run=run, **options)) as client:
            return await client.post(path, headers=headers, json=request)

    return asyncio.run(post())


def test_loaded_as_vllm_loads_it_a_real_reply_gets_keys(lake, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"num_hidden_layers":24,"num_local_experts":32,"num_experts_per_tok":8}')
    monkeypatch.setenv("ROUTELAKE_LAKE", lake.url)
    monkeypatch.setenv("ROUTELAKE_RUN", "served")
    engine = Engine(real_bytes("chat_n2"))
    engine.app.state.args = SimpleNamespace(model=str(tmp_path))
    engine.app.add_middleware(RoutingMiddleware)
    headers = {"X-Routelake-Step": "7", "X-Routelake-Group": "g", "X-Routelake-Labels": "domain=poetry, level=3"}
    with serve(engine.app) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client:
        answer = client.chat.completions.with_raw_response.create(model="m", messages=[], extra_headers=headers)
        expected = real_bytes("chat_n2")
        for choice, original in zip(answer.parse().choices, real("chat_n2")["choices"], strict=True):
            key = choice.routed_experts
            routing = lake.run(key["run"]).get(key["request_id"])  # at once: the reply waited for the commit
            np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(original))
            assert (routing.step, routing.group, routing.labels) == (7, "g", {"domain": "poetry", "level": "3"})
            short = json.dumps(key, separators=(",", ":"))
            expected = expected.replace(json.dumps(original["routed_experts"]).encode(), short.encode())
    assert answer.content == expected


@pytest.mark.parametrize(
    ("route", "place"),
    [("sglang", "meta_info"), ("sglang_chat", "sglext"), ("fastdeploy", None)],
)
def test_the_key_stands_where_each_engine_puts_its_routing(run, route, place):
    sample = Sample.make()
    answer = ask(run, getattr(sample, route)("a")).json()
    assert (answer[place] if place else answer)["routed_experts"] == {"run": "r", "request_id": "a"}
    sample.check(run.get("a"))


def test_a_generate_request_supplies_the_prompt_that_its_reply_lacks(run):
    sample = Sample.make()
    ask(run, [sample.sglang("a") | {"prompt_token_ids": None}], "/generate", request={"input_ids": [sample.prompt]})
    sample.check(run.get("a"))
    ask(run, sample.sglang("image") | {"prompt_token_ids": None}, "/generate", request={"input_ids": [1, 2]})
    sample.check(run.get("image"), tokens=False)


def test_headers_join_turns_under_any_id(granite):
    request_id = '任务 "1"/%41'
    headers = {"x-routelake-request-id": json.dumps(request_id), "x-routelake-labels": json.dumps({"a,b": "é="})}
    ask(granite, real("chat_plain"), headers=headers | {"x-routelake-final": "false"})
    assert not granite.get(request_id).complete
    ask(granite, real("chat_turn2_prompt_start"), headers=headers | {"x-routelake-policy-version": "2"})
    routing = granite.get(request_id)
    np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(real("chat_turn2_full")["choices"][0]))
    assert (routing.complete, routing.labels, routing.policy_version[-1]) == (True, {"a,b": "é="}, 2)


@pytest.mark.parametrize(("name", "value"), [("step", "-1"), ("final", "maybe"), ("labels", "{"), ("stpe", "1")])
def test_a_bad_header_is_refused_before_the_engine_works(run, name, value):
    engine = Engine()
    answer = ask(run, engine, headers={f"x-routelake-{name}": value})
    assert (answer.status_code, engine.requests) == (400, [])
    assert f"x-routelake-{name}" in answer.json()["error"]["message"]


def test_only_last_turn_deletes_the_turn_before(run):
    for turn in range(3):
        ask(run, Sample.make().fastdeploy(f"chatcmpl-d:0:{turn}:0-{UUID}"), only_last_turn=True)
        assert run.request_ids() == [f"d:0:{turn}:0"]


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        (real_bytes("chat_plain"), {}, "experts must have shape"),
        (b'{"choices": [{"routed_experts": null}]}', {}, "--enable-return-routed-experts"),
        (b'{"choices": [{"routed_experts": "QUJD', {}, "not valid JSON"),
        (json.dumps(Sample.make().vllm()).encode(), {"max_bytes": 100}, "past the limit of 100 bytes"),
    ],
    ids=range(4),
)
def test_a_reply_that_cannot_be_stored_is_passed_on_as_it_is(run, caplog, body, options, cause):
    answer = ask(run, Engine(body), **options)
    assert (answer.status_code, answer.content, run.request_ids()) == (200, body, [])
    assert cause in answer.headers["x-routelake-error"] and cause in caplog.text


@pytest.mark.parametrize("max_bytes", [None, 100])
def test_a_reply_in_pieces_is_held_only_up_to_the_limit(run, max_bytes):
    body, sent, held = json.dumps(Sample.make().vllm()).encode(), [], []

    async def engine(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        for first in range(0, len(body), 10):
            held.append(first - sum(len(message.get("body", b"")) for message in sent))
            await send({"type": "http.response.body", "body": body[first : first + 10], "more_body": True})
        await send({"type": "http.response.body"})

    async def collect(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
    asyncio.run(RoutingMiddleware(engine, run=run, max_bytes=max_bytes)(scope, None, collect))
    answer = b"".join(message.get("body", b"") for message in sent)
    assert [bool(message.get("more_body")) for message in sent[1:]] == [True] * (len(sent) - 2) + [False]
    if max_bytes:
        assert answer == body and max(held) <= max_bytes
    else:
        assert json.loads(answer)["choices"][0]["routed_experts"] == {"run": "r", "request_id": "r"}


def test_when_the_store_fails_the_reply_keeps_its_routing(run, tmp_path):
    engine, blocker = Engine(json.dumps(Sample.make().vllm()).encode()), tmp_path / "lake" / "tokens"
    blocker.touch()
    with serve(RoutingMiddleware(engine.app, run=run)) as url:
        answer = httpx.post(url + CHAT, trust_env=False, timeout=60)
        assert answer.content == engine.body and "x-routelake-error" in answer.headers
        blocker.unlink()
        answer = httpx.post(url + CHAT, trust_env=False, timeout=60)
        assert answer.json()["choices"][0]["routed_experts"] == {"run": "r", "request_id": "r"}


@pytest.fixture
def stuck(monkeypatch):
    """Makes a method of the writer block until `go` is set."""
    events = SimpleNamespace(entered=threading.Event(), go=threading.Event())

    def stick(name):
        original = getattr(Writer, name)

        def blocked(*arguments, **keywords):
            events.entered.set()
            if not events.go.wait(20):
                raise StorageError("the event loop did not run meanwhile")
            return original(*arguments, **keywords)

        monkeypatch.setattr(Writer, name, blocked)
        return events

    yield stick
    events.go.set()


@pytest.mark.parametrize("method", ["append", "flush"])
def test_the_loop_serves_on_while_the_lake_is_stuck(run, stuck, method):
    events, engine = stuck(method), Engine(json.dumps(Sample.make().vllm()).encode())

    async def scenario():
        async with client_of(RoutingMiddleware(engine.app, run=run)) as client:
            headers = [{"x-routelake-request-id": str(number)} for number in range(100)]
            posts = asyncio.gather(*(client.post(CHAT, headers=each) for each in headers))
            await asyncio.to_thread(events.entered.wait, 20)
            assert (await client.get("/health")).status_code == 200 and not posts.done()
            events.go.set()
            return await posts

    assert not any("x-routelake-error" in answer.headers for answer in asyncio.run(scenario()))
    assert len(run.request_ids()) == 100


def test_a_lake_that_hangs_costs_a_reply_only_the_timeout(run, stuck):
    stuck("flush")
    reply = Sample.make().vllm()
    answer = ask(run, reply, timeout=0.05)
    assert answer.json() == reply and "within 0.05 s" in answer.headers["x-routelake-error"]


def test_the_awaitable_call_leaves_the_loop_free(run, stuck):
    events, sample = stuck("append"), Sample.make()

    async def scenario(writer):
        storing = asyncio.create_task(astore_reply(writer, sample.vllm(), request_id="mine", step=2))
        await asyncio.to_thread(events.entered.wait, 20)
        events.go.set()
        return await storing

    with run.writer() as writer:
        assert asyncio.run(scenario(writer)) == ["mine"]
    sample.check(run.get("mine"))
    assert run.get("mine").step == 2


def test_other_routes_and_errors_pass_untouched(granite):
    engine = Engine(real_bytes("chat_plain"))
    other = ask(granite, engine, "/v1/embeddings")
    engine.status = 400
    for answer in (other, ask(granite, engine)):
        assert answer.content == engine.body and "x-routelake-error" not in answer.headers
    assert granite.request_ids() == []


def test_shutdown_commits_what_did_not_wait(run):
    sample = Sample.make()
    with serve(RoutingMiddleware(Engine(json.dumps(sample.vllm()).encode()).app, run=run, wait=False)) as url:
        httpx.post(url + CHAT, trust_env=False, timeout=60)
    sample.check(run.get("r"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"LAKE": ""}, "set ROUTELAKE_LAKE"),
        ({"RUN": "new"}, "set ROUTELAKE_MODEL"),
        ({"WAIT": "perhaps"}, "ROUTELAKE_WAIT must be true or false"),
    ],
)
def test_a_server_that_is_set_up_wrongly_does_not_start(lake, run, monkeypatch, settings, cause):
    for name, value in ({"LAKE": lake.url, "RUN": "r"} | settings).items():
        monkeypatch.setenv(f"ROUTELAKE_{name}", value)
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "lifespan.startup"})
    asyncio.run(RoutingMiddleware(Engine().app)({"type": "lifespan"}, inbox.get, outbox.put))
    message = outbox.get_nowait()
    assert message["type"] == "lifespan.startup.failed" and cause in message["message"]
