import asyncio
import logging

import httpx
import pytest

from routelake.ingest import RoutingMiddleware
from tests.ingest.engines.test_streams import NAMES, check, text_of
from tests.ingest.http.servers import Engine, serve
from tests.ingest.http.test_middleware import CHAT, ask
from tests.ingest.samples import DATA, real_sglang
from tests.ingest.wrong_rows import test_disaggregation, test_host_cache, test_overshoot


def stream_through(run, data, on_chunk, piece=100):
    async def engine(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for first in range(-(-len(data) % piece), len(data), piece):
            await send({"type": "http.response.body", "body": data[max(first, 0) : first + piece], "more_body": True})

    async def collect(message):
        if "body" in message:
            on_chunk(message["body"])

    middleware = RoutingMiddleware(engine, run=run)
    asyncio.run(middleware({"type": "http", "method": "POST", "path": CHAT, "headers": []}, None, collect))
    return middleware.stats


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_a_stream_is_passed_on_unchanged_and_committed_before_its_end(tiny, monkeypatch, name, batch_bytes):
    monkeypatch.setattr("routelake.ingest.http.stream_tap._BATCH_BYTES", batch_bytes)
    data, seen = text_of(name).encode(), []
    stats = stream_through(tiny, data, lambda chunk: seen.append((chunk, len(tiny.request_ids()))))
    assert b"".join(chunk for chunk, _ in seen) == data
    assert [count for _, count in seen] == [0] * (len(seen) - 1) + [1]
    assert (stats.stored_replies, stats.unstored_replies) == (1, 0)
    check(tiny, name)


def test_a_caller_that_hangs_up_on_the_last_event_loses_nothing(tiny):
    stream_through(tiny, text_of("generate_stream").removesuffix("data: [DONE]\n\n").encode(), lambda chunk: None)
    check(tiny, "generate_stream")


def test_every_reply_that_is_not_stored_is_counted_and_each_kind_is_logged(granite, caplog):
    engine = Engine((DATA / "vllm" / "chat_stream.sse").read_bytes())
    middleware = RoutingMiddleware(engine.app, run=granite)

    with serve(middleware) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        engine.kind = "text/event-stream"
        for _ in range(3):
            assert client.post(CHAT).content == engine.body
        engine.kind = "application/json"
        assert "Responses" in client.post("/v1/responses").headers["x-routelake-error"]
    assert (middleware.stats.stored_replies, middleware.stats.unstored_replies) == (0, 4)
    assert caplog.text.count("stream=false") == caplog.text.count("Responses") == 1
    assert "0 replies were stored and 4 were not" in caplog.text


def test_warnings_reach_vllms_log_though_it_mutes_the_root_logger(run, caplog, monkeypatch):
    lines, handler, ours = [], logging.Handler(), logging.getLogger("routelake")
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [handler])
    monkeypatch.setattr(ours, "parent", ours.parent)
    with caplog.at_level(logging.ERROR), caplog.at_level(logging.INFO, "vllm"):
        ask(run, {"choices": [{"routed_experts": None}]})
    assert len(lines) == 1 and "--enable-return-routed-experts" in lines[0]


def test_the_request_tells_the_middleware_the_offset_and_the_half(run):
    ask(run, test_overshoot.drafted(29, 2), request={"routed_experts_start_len": 29})
    test_overshoot.SAMPLE.check(run.get("t"), start=29)
    prefill, decode = test_disaggregation.halves(0)
    ask(run, decode, request=test_disaggregation.HANDOVER)
    assert not run.get("r").complete
    ask(run, prefill, request={"kv_transfer_params": {"do_remote_decode": True}})
    test_disaggregation.check(run.get("r"))


def test_the_host_cache_can_be_declared_in_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("ROUTELAKE_HOST_CACHE", "1")
    ask(tiny, real_sglang("host_hit_again"), "/generate")
    test_host_cache.check_damaged(tiny, "host_hit_again")
