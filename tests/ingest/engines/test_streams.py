import asyncio
import copy
import json

import numpy as np
import pytest
from openai.types.chat import ChatCompletionChunk

from routelake.ingest import astore_reply
from tests.ingest.samples import DATA, Sample, refusal, sglang_reads, stored

NAMES = ["generate_stream", "chat_stream"]
TOKENS = {
    "generate_stream": [1534, 372, 20795, 32, 25319, 46152, 41537, 30485, 42703],
    "chat_stream": [
        49152,
        496,
        49153,
        558,
        312,
        456,
        1062,
        32,
        0,
        49152,
        17594,
        49153,
        15040,
        10658,
        37914,
        9408,
        3196,
    ],
}


def text_of(name):
    return (DATA / "sglang" / f"{name}.sse").read_text()


def events_of(name):
    return [json.loads(line[5:]) for line in text_of(name).splitlines() if line.startswith("data: {")]


def check(run, name):
    events = events_of(name)
    owner = events[-1]["meta_info"] if name == "generate_stream" else events[-2]["sglext"]
    routing = run.get(events[0].get("id") or owner["id"])
    np.testing.assert_array_equal(routing.experts[:-1], sglang_reads(owner))
    assert (routing.token_ids.tolist(), routing.complete, routing.finish_reason) == (TOKENS[name], True, "length")


FORMS = {
    "text": text_of,
    "bytes with crlf and a comment": lambda name: (": ping\n\n" + text_of(name)).replace("\n", "\r\n").encode(),
    "lines": lambda name: iter(text_of(name).encode().splitlines()),
    "events": events_of,
    "iterator": lambda name: iter(events_of(name)),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", FORMS)
def test_a_real_sglang_stream_is_stored_in_any_form(tiny, name, form):
    assert len(stored(tiny, FORMS[form](name))) == 1
    check(tiny, name)


def test_the_openai_clients_asynchronous_stream_is_stored(tiny):
    async def chunks():
        for event in events_of("chat_stream"):
            yield ChatCompletionChunk.construct(**event)

    assert "astore_reply" in refusal(tiny, chunks())
    with tiny.writer() as writer:
        asyncio.run(astore_reply(writer, chunks()))
    check(tiny, "chat_stream")


@pytest.mark.parametrize("form", ["sse", "jsonl", "wrapped"])
def test_a_file_may_hold_many_streams(tiny, cli, tmp_path, form):
    names = ["chat_stream", "generate_stream", "chat_stream"]
    content = {
        "sse": "event: any\n".join(map(text_of, names)),
        "jsonl": "\n".join(json.dumps(event) for name in names[:2] for event in events_of(name)),
        "wrapped": "\n".join(json.dumps({"reply": text_of(name)}) for name in names),
    }[form]
    (tmp_path / "in").write_text(content)
    result = cli("ingest", tmp_path / "in", "--run", "tiny")
    assert result.status == 0 and "Stored 2 sequences" in result.out
    for name in NAMES:
        check(tiny, name)


@pytest.mark.parametrize("name", NAMES)
def test_a_stream_that_is_cut_short_is_refused(tiny, name):
    assert "ends before its reply is finished" in refusal(tiny, events_of(name)[:3])
    assert "cut short" in refusal(tiny, text_of(name)[:500])


def test_chunks_of_two_streams_are_never_mixed(tiny):
    events = events_of("chat_stream")
    assert "no routing" in refusal(tiny, [*events[:-2], events[-2] | {"id": "other"}, events[-1]])


def native_events(sample, name, index):
    """As with --incremental-streaming-output."""
    reply = sample.sglang(name) | {"index": index}
    for done in range(1, len(sample.output) + 1):
        meta = reply["meta_info"] | {"completion_tokens": done}
        meta["output_token_logprobs"] = meta["output_token_logprobs"][done - 1 : done]
        if done < len(sample.output):
            meta |= {"finish_reason": None, "routed_experts": None}
        yield reply | {"output_ids": sample.output[done - 1 : done], "meta_info": meta}


def test_an_incremental_batch_is_joined_in_the_order_of_its_prompts(run):
    samples = [Sample.make(0, output=5), Sample.make(1, output=3)]
    events = [event for index, sample in enumerate(samples) for event in native_events(sample, f"s{index}", index)]
    events.sort(key=lambda event: event["meta_info"]["completion_tokens"])
    before = copy.deepcopy(events)
    for sample, routing in zip(samples, stored(run, events, request_id="mine"), strict=True):
        sample.check(routing)
        assert routing.logprobs[5:].tolist() == sample.logprobs
    assert events == before


def test_vllms_token_route_sends_its_routing_with_the_last_token(run):
    sample = Sample.make()
    whole, events = sample.vllm()["choices"][0], []
    for token, entry in zip(sample.output, whole["logprobs"]["content"], strict=True):
        choice = {"index": 0, "token_ids": [token], "logprobs": {"content": [entry]}, "finish_reason": None}
        events.append({"request_id": "t", "choices": [choice]})
    events[0]["prompt_token_ids"] = sample.prompt
    choice |= {"finish_reason": "stop", "routed_experts": whole["routed_experts"]}
    (routing,) = stored(run, events)
    sample.check(routing)
    assert (routing.request_id, routing.logprobs[5:].tolist()) == ("t", sample.logprobs)
