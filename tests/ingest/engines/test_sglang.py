import numpy as np
import pytest
from openai.types.chat import ChatCompletion

import routelake
from tests.ingest.samples import Sample, b64, missing, real_sglang, refusal, sglang_reads, stored


@pytest.mark.parametrize("name", ["generate", "generate_prefix_hit", "chat", "weights_old_prefix"])
def test_a_real_reply_is_stored_whole(tiny, caplog, name):
    reply = real_sglang(name)
    (routing,) = stored(tiny, reply)
    np.testing.assert_array_equal(routing.experts[:-1], sglang_reads(reply.get("sglext") or reply["meta_info"]))
    assert routing.complete and not missing(routing) and routing.token_ids.min() >= 0 and not caplog.text


def test_a_real_request_aborted_in_the_queue_is_stored_without_routing(tiny):
    reply = real_sglang("abort_queued")
    (routing,) = stored(tiny, reply)
    assert (routing.token_ids.tolist(), routing.finish_reason) == (reply["prompt_token_ids"], "abort")
    assert not routing.valid.any()


@pytest.mark.parametrize(("older", "expected"), [("1", 1), ("default", -1)])
def test_cached_rows_keep_the_version_that_computed_them(tiny, older, expected):
    reply = real_sglang("weights_old_prefix")
    reply["meta_info"]["prefill_weight_versions"][0]["version"] = older
    assert stored(tiny, reply)[0].policy_version.tolist() == [expected] * 14 + [2] * 10


@pytest.mark.parametrize("options", [{}, {"policy_version": 5}])
def test_rows_recomputed_under_new_weights_are_missing(tiny, caplog, options):
    reply = real_sglang("weights_retracted")
    (routing,) = stored(tiny, reply, **options)
    assert missing(routing) == list(range(13)) and "13 rows" in caplog.text and "retraction" in caplog.text
    np.testing.assert_array_equal(routing.experts[13:-1], sglang_reads(reply["meta_info"])[13:])
    assert routing.policy_version.tolist() == ([5] * 37 if options else [1] * 13 + [2] * 24)


def test_a_retraction_under_the_same_weights_and_new_weights_without_one_lose_nothing(tiny):
    same, in_place = real_sglang("generate"), real_sglang("weights_retracted")
    same["meta_info"]["num_retractions"], in_place["meta_info"]["num_retractions"] = 2, 0
    assert [missing(routing) for routing in stored(tiny, [same, in_place])] == [[], []]


def test_experts_that_compute_nothing_are_kept_and_their_stand_ins_refused(lake):
    run = lake.create_run("longcat", routelake.ModelShape(4, 16 + 8, 4))
    sample, masked = (Sample.make(shape=run.shape) for _ in range(2))
    masked.experts[masked.experts >= 16] = 0
    assert "an expert is repeated" in refusal(run, masked.sglang())
    sample.check(stored(run, sample.sglang())[0])
    assert sample.experts.max() >= 16


@pytest.mark.parametrize("route", ["sglang", "sglang_chat"])
@pytest.mark.parametrize("start", [0, 3])
def test_the_start_is_derived_from_the_row_count(run, route, start):
    sample = Sample.make()
    reply = getattr(sample, route)(start=start)
    (routing,) = stored(run, ChatCompletion.construct(**reply) if route == "sglang_chat" else reply)
    sample.check(routing, start)
    assert routing.logprobs[5:].tolist() == sample.logprobs
    assert (routing.finish_reason, set(routing.policy_version[start:])) == ("stop", {7})


def test_the_prompt_comes_from_the_caller_or_its_logprobs_or_is_unknown(run):
    sample = Sample.make()
    reply = sample.sglang() | {"prompt_token_ids": None}
    sample.check(stored(run, reply, request_id="given", prompt_token_ids=sample.prompt)[0])
    (unknown,) = stored(run, reply, request_id="unknown")
    sample.check(unknown, tokens=False)
    assert set(unknown.token_ids) == {-1}
    reply["meta_info"]["input_token_logprobs"] = [[None, token, None] for token in sample.prompt]
    sample.check(stored(run, reply, request_id="scored")[0])


@pytest.mark.parametrize("counts", [{}, {"prompt_tokens": 0}])
def test_a_request_aborted_in_the_queue_takes_its_length_from_its_prompt(run, counts):
    sample = Sample.make()
    meta = {"id": "b", "finish_reason": {"type": "abort"}, "completion_tokens": 0, **counts}
    aborted = {"text": "", "output_ids": [], "meta_info": meta}
    assert "give prompt_token_ids" in refusal(run, aborted)
    whole, cut = stored(run, [sample.sglang("a"), aborted], prompt_token_ids=sample.prompt)
    (echoed,) = stored(run, aborted | {"prompt_token_ids": sample.prompt}, request_id="c")
    sample.check(whole)
    for routing in (cut, echoed):
        assert (routing.token_ids.tolist(), routing.finish_reason) == (sample.prompt, "abort")
        assert not routing.valid.any() and not routing.sampled.any()


def test_a_prompt_of_the_wrong_length_is_refused(run):
    reply = Sample.make().sglang() | {"prompt_token_ids": None}
    assert "counts 5 prompt tokens" in refusal(run, reply, prompt_token_ids=[1, 2])


def test_a_batch_pairs_each_prompt_with_its_samples(run):
    samples = [Sample.make(seed) for seed in (0, 0, 1, 1)]
    replies = [sample.sglang(f"id{number}") | {"prompt_token_ids": None} for number, sample in enumerate(samples)]
    routings = stored(run, replies, prompt_token_ids=[samples[0].prompt, samples[2].prompt])
    for sample, routing in zip(samples, routings, strict=True):
        sample.check(routing)


def test_several_chat_choices_need_their_own_meta_info(run):
    samples = [Sample.make(0), Sample.make(1, output=6)]
    reply = samples[0].sglang_chat()
    reply["choices"] = [{"index": n, "prompt_token_ids": sample.prompt} for n, sample in enumerate(samples)]
    assert "return_meta_info=true" in refusal(run, reply)
    del reply["sglext"]
    for choice, sample in zip(reply["choices"], samples, strict=True):
        choice["meta_info"] = sample.sglang()["meta_info"]
    for sample, routing in zip(samples, stored(run, reply), strict=True):
        sample.check(routing)


def test_a_version_that_is_no_number_is_kept_as_text(run):
    reply = Sample.make().sglang()
    reply["meta_info"]["weight_versions"] = [{"version": "default", "start": 0, "end": 4}]
    assert set(stored(run, reply)[0].policy_version) == {-1}
    assert run._snapshot().merged.segments["policy_text"].to_pylist() == ["default"]


def test_a_reply_without_routing_names_both_switches(run):
    native, chat = Sample.make().sglang(), Sample.make().sglang_chat()
    del native["meta_info"]["routed_experts"], chat["sglext"]
    for reply in (native, chat):
        assert "SGLang with --enable-return-routed-experts, and set return_routed_experts=true" in refusal(run, reply)


@pytest.mark.parametrize(("ids", "cause"), [(63, "no whole number of rows"), (128, "has 16 rows")])
def test_a_payload_that_does_not_fit_the_shape_is_refused(run, ids, cause):
    reply = Sample.make().sglang()
    reply["meta_info"]["routed_experts"] = b64(np.zeros(ids, "i4").tobytes())
    assert cause in refusal(run, reply)


def test_a_column_for_a_shared_expert_is_refused(run):
    wide = Sample.make(shape=routelake.ModelShape(4, 9, 3, [1, 2, 3]))
    assert "is the model's shape right?" in refusal(run, wide.sglang())
