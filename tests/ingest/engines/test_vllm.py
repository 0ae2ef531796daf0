import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

import routelake
from routelake import ConflictError, ModelShape
from routelake.ingest import store_reply
from routelake.lake.write.writer_process import WriterProcess
from tests.ingest.samples import DATA, Sample, b64, npy, numpy_reads, real, real_bytes, refusal, stored


@pytest.mark.parametrize("name", ["chat_plain", "chat_n2", "chat_prefix_hit", "completions_plain"])
@pytest.mark.parametrize("form", ["dict", "bytes", "openai"])
def test_a_real_reply_is_stored_whole(granite, name, form):
    reply = real(name)
    model = Completion if name.startswith("completions") else ChatCompletion
    given = {"dict": real(name), "bytes": real_bytes(name), "openai": model.construct(**real(name))}[form]
    routings = stored(granite, given, step=3, group="g", labels={"domain": "prose"})
    suffixes = ["#0", "#1"] if name == "chat_n2" else [""]
    assert [routing.request_id for routing in routings] == [reply["id"] + suffix for suffix in suffixes]
    for routing, choice in zip(routings, reply["choices"], strict=True):
        prompt = choice.get("prompt_token_ids") or reply["prompt_token_ids"]
        logprobs = choice["logprobs"].get("token_logprobs") or [e["logprob"] for e in choice["logprobs"]["content"]]
        np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(choice))
        assert routing.token_ids.tolist() == prompt + choice["token_ids"]
        assert routing.sampled.tolist() == [False] * len(prompt) + [True] * 16
        assert routing.logprobs[len(prompt) :].tolist() == logprobs
        assert routing.complete and routing.valid[:-1].all()
        assert (routing.step, routing.group, routing.labels) == (3, "g", {"domain": "prose"})
        assert routing.finish_reason == choice["finish_reason"]


def test_a_prefix_hit_is_counted_as_cached(granite, lake):
    reply = real("chat_prefix_hit")
    stored(granite, reply)
    query = "SELECT sum(tokens) FROM expert_load WHERE cached AND layer = 0"
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert routelake.connect(lake.url).sql(query).fetchall() == [(8 * cached,)]


@pytest.mark.parametrize("second", ["chat_turn2_full", "chat_turn2_prompt_start"])
def test_one_request_id_joins_real_turns(granite, second):
    assert not stored(granite, real("chat_plain"), request_id="t", final=False, policy_version=1)[0].complete
    (routing,) = stored(granite, real(second), request_id="t", policy_version=2)
    np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(real("chat_turn2_full")["choices"][0]))
    assert routing.complete
    assert routing.sampled.sum() == 32
    assert routing.policy_version[:-1].tolist() == [1] * 82 + [2] * 30


def test_a_rewritten_history_is_a_conflict(granite):
    second = real("chat_turn2_full")
    second["prompt_token_ids"][70] += 1
    stored(granite, real("chat_plain"), request_id="t")
    with pytest.raises(ConflictError, match="position 70"):
        stored(granite, second, request_id="t")


def test_a_reply_without_token_ids_is_placed_by_its_usage(granite):
    reply = real("chat_no_token_ids")
    (routing,) = stored(granite, reply)
    np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(reply["choices"][0]))
    assert set(routing.token_ids) == {-1}
    assert routing.sampled.sum() == 16


@pytest.mark.parametrize("has_ids", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("start", [0, 8])
def test_turns_that_cannot_be_checked_never_make_a_complete_request(run, caplog, has_ids, start):
    turns = [Sample.make(0).vllm(), Sample.make(1, prompt=11).vllm(start=start)]
    for turn, (reply, with_ids) in enumerate(zip(turns, has_ids, strict=True)):
        reply["prompt_token_ids"] = reply["prompt_token_ids"] if with_ids else None
        (routing,) = stored(run, reply, request_id="t", final=bool(turn))
    assert not routing.complete and "return_token_ids" in caplog.text
    run.compact()
    assert not run.get("t").complete


def test_a_single_turn_is_complete_without_token_ids_even_if_stored_twice(run, caplog):
    for _ in range(2):
        assert stored(run, Sample.make().vllm() | {"prompt_token_ids": None}, request_id="t")[0].complete
    assert not caplog.text


def several(samples, start=0):
    reply = samples[0].vllm()
    reply["choices"] = [sample.vllm(start=start)["choices"][0] | {"index": n} for n, sample in enumerate(samples)]
    reply["usage"]["completion_tokens"] = sum(len(sample.output) for sample in samples)
    return reply


def test_choices_of_unequal_length_are_placed_without_token_ids(run):
    samples = [Sample.make(0, output=2), Sample.make(1, output=7)]
    reply = several(samples, start=3) | {"prompt_token_ids": None}
    for choice in reply["choices"]:
        choice |= {"token_ids": None, "logprobs": None}
    assert "return_token_ids" in refusal(run, reply | {"object": "text_completion"})
    for sample, routing in zip(samples, stored(run, reply), strict=True):
        sample.check(routing, start=3, tokens=False)


def request_output(sample, request_id="0", **output):
    logprobs = [
        {99_999: SimpleNamespace(logprob=0.0), token: SimpleNamespace(logprob=value)}
        for token, value in zip(sample.output, sample.logprobs, strict=True)
    ]
    fields = {"index": 0, "token_ids": tuple(sample.output), "logprobs": logprobs, "finish_reason": "stop"}
    outputs = [SimpleNamespace(**fields | {"routed_experts": sample.all_layers("u1")} | output)]
    return SimpleNamespace(request_id=request_id, prompt_token_ids=sample.prompt, outputs=outputs, finished=True)


def test_a_list_of_request_outputs_is_stored_without_its_dense_layers(run):
    samples = [Sample.make(0), Sample.make(1)]
    outputs = [request_output(sample, str(number)) for number, sample in enumerate(samples)]
    routings = stored(run, outputs) + stored(run, outputs, request_id="mine")
    assert [routing.request_id for routing in routings] == ["0", "1", "mine#0", "mine#1"]
    for sample, routing in zip(samples * 2, routings, strict=True):
        sample.check(routing)
        assert routing.layers == (1, 2, 3)
        assert routing.logprobs[5:].tolist() == sample.logprobs


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("last_rows", [0, 1])
def test_prompt_rows_in_a_field_of_their_own_go_before_each_choices(run, with_ids, last_rows):
    samples = [Sample.make(0, output=1), Sample.make(1, output=7)]
    samples[1].prompt, samples[1].experts[:5] = samples[0].prompt, samples[0].experts
    reply = several(samples) | {"prompt_routed_experts": samples[0].experts.tolist()}
    for choice, sample in zip(reply["choices"], samples, strict=True):
        choice["routed_experts"] = sample.experts[5:].tolist() + sample.experts[:last_rows].tolist()
        choice["token_ids"] = choice["token_ids"] if with_ids else None
    for sample, routing in zip(samples, stored(run, reply), strict=True):
        sample.check(routing, tokens=with_ids)


def test_split_rows_that_are_absent_are_missing_and_shift_nothing(run):
    sample = Sample.make()
    output = request_output(sample, routed_experts=sample.experts[5:7].astype("i2"))
    output.prompt_routed_experts = np.concatenate([np.full((2, 3, 2), -1), sample.experts[2:5]])
    sample.check_all_but(stored(run, output)[0], [0, 1, 7])
    output.prompt_routed_experts = None
    sample.check_all_but(stored(run, output, request_id="b")[0], [0, 1, 2, 3, 4, 7])


def test_a_writer_process_serves_as_a_writer(run):
    with WriterProcess(run) as writer:
        assert store_reply(writer, Sample.make().vllm()) == ["r"]
    Sample.make().check(run.get("r"))


def test_a_weight_version_belongs_to_the_pass_that_sampled_the_token(run):
    spans = [SimpleNamespace(version="3", start=0, end=2), SimpleNamespace(version="4", start=2, end=4)]
    (routing,) = stored(run, request_output(Sample.make(prompt=5, output=4), weight_versions=spans))
    # Tokens 5 and 6 came from version 3, out of rows 4 and 5.
    assert routing.policy_version.tolist() == [3, 3, 3, 3, 3, 3, 4, 4, 4]


def test_a_request_aborted_before_any_forward_pass_is_missing(run):
    (routing,) = stored(run, request_output(Sample.make(), routed_experts=None, finish_reason="abort"))
    assert len(routing.valid) == 9 and not routing.valid.any()


def test_an_aborted_reply_cannot_claim_any_length(run):
    choice = {"finish_reason": "abort", "routed_experts": None}
    reply = {"id": "a", "choices": [choice], "usage": {"prompt_tokens": 3_000_000, "completion_tokens": 0}}
    assert "past the limit of 1,048,576" in refusal(run, reply)


@pytest.mark.parametrize(("prompt", "start"), [(1, 0), (5, 5)])
def test_a_reply_with_no_rows_is_stored(run, prompt, start):
    sample = Sample.make(prompt=prompt, output=1)
    sample.check(stored(run, sample.vllm(start=start))[0], start)


def test_the_token_route_takes_its_prompt_from_the_caller(run):
    sample = Sample.make()
    reply = {"request_id": "tokens-1", "choices": sample.vllm()["choices"], "usage": sample.vllm()["usage"]}
    (routing,) = stored(run, reply, prompt_token_ids=np.array(sample.prompt))
    assert routing.request_id == "tokens-1"
    sample.check(routing)


def test_a_reply_without_routing_names_the_flag(granite):
    reply = real("chat_plain")
    reply["choices"][0]["routed_experts"] = None
    assert refusal(granite, reply).endswith("start vLLM with --enable-return-routed-experts")
    del reply["choices"][0]["routed_experts"]
    assert all(flag in refusal(granite, reply) for flag in ("return_routed_experts=true", "--routing-replay-config"))


def test_streams_errors_and_unfinished_outputs_are_refused_by_name(granite):
    assert "stream=false" in refusal(granite, (DATA / "vllm" / "chat_stream.sse").read_text())
    assert "stream=false" in refusal(granite, {"object": "chat.completion.chunk", "choices": []})
    assert "Responses" in refusal(granite, {"object": "response", "output": [], "error": None})
    assert "must be between 0 and the prompt length" in refusal(granite, real("completions_prompt_start_too_big"))
    assert "not finished" in refusal(granite, SimpleNamespace(outputs=[], finished=False))


def test_a_layer_of_zeros_in_one_choice_stores_no_choice(run):
    samples = [Sample.make(0), Sample.make(0)]
    samples[1].experts[:, 1] = 0
    assert "'r#1': position 0, layer 2" in refusal(run, several(samples))


def test_another_models_reply_is_refused(lake):
    assert "[rows, 48, 8]" in refusal(lake.create_run("other", ModelShape(48, 128, 8)), real("chat_plain"))


def header(descr, shape):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b64(header("|u1", (10**9, 4, 2)) + bytes(64)), "claims uint8 [1000000000, 4, 2], but 64 bytes"),
        (b64(header("|u1", (0, 10**19, 2))), "claims"),
        (b64(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"), "header of routed_experts is damaged"),
        (b64(npy(np.array([[[{}]]], object))), "not Python objects"),
        (b64(npy(np.zeros((8, 4, 2), "f4"))), "must hold integers"),
        (b64(npy(np.zeros((9, 4, 2), "u1"))), "has 9 rows"),
        (b64(npy(np.zeros((2, 4, 2), "u1"))), "has 2 rows"),
        (b64(bytes(64)), "not a .npy array"),
        ("abc", "not valid base64"),
        ("né", "not valid base64"),
        ({"run": "r", "request_id": "x"}, "in the lake already"),
    ],
)
def test_a_bad_payload_is_refused_in_little_memory(run, payload, cause):
    reply = Sample.make().vllm()
    reply["choices"][0]["routed_experts"] = payload
    assert cause in refusal(run, reply)
    tracemalloc.start()  # only now, when no import is left to happen
    refusal(run, reply)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
