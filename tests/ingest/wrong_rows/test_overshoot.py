import numpy as np
import pytest

from tests.ingest.samples import Sample, b64, missing, real_sglang, refusal, sglang_reads, stored

SAMPLE = Sample.make(prompt=40, output=20)
FIRST_TURN = Sample(SAMPLE.prompt[:18], SAMPLE.prompt[18:30], [-1.0] * 12, SAMPLE.experts[:29], SAMPLE.shape)
SPECULATED = {"spec_verify_ct": 7}


def drafted(start, surplus, **meta):
    reply, rows = SAMPLE.sglang("t"), [SAMPLE.all_layers("<i4", start), Sample.make(9).all_layers("<i4")[:surplus]]
    reply["meta_info"] |= {"routed_experts": b64(np.concatenate(rows).tobytes()), **meta}
    return reply


def test_a_surplus_after_all_rows_is_cut(run):
    assert "is the model's shape right?" in refusal(run, drafted(0, 2))
    SAMPLE.check(stored(run, drafted(0, 2, **SPECULATED))[0])


@pytest.mark.parametrize("meta", [{}, SPECULATED])
@pytest.mark.parametrize("body", [{"routed_experts_start_len": 29}, '{"extra_body": {"routed_experts_start_len": 29}}'])
def test_the_requests_offset_places_the_rows(run, meta, body):
    SAMPLE.check(stored(run, drafted(29, 2, **meta), request=body)[0], start=29)


def test_an_engine_that_ignores_the_offset_loses_nothing(run):
    SAMPLE.check(stored(run, drafted(0, 0, **SPECULATED), request={"routed_experts_start_len": 9})[0])


@pytest.mark.parametrize(("surplus", "lost"), [(0, []), (2, range(29, 59))])
def test_without_the_request_only_rows_that_follow_the_turn_before_are_kept(run, caplog, surplus, lost):
    stored(run, FIRST_TURN.sglang("t"), final=False)
    SAMPLE.check_all_but(stored(run, drafted(29, surplus, **SPECULATED))[0], lost)
    assert ("speculative decoding" in caplog.text) == bool(surplus)


def test_only_an_sglang_that_cuts_drafts_is_believed_with_nothing_to_go_by(run, tiny):
    assert not stored(run, drafted(29, 2, **SPECULATED))[0].valid.any()
    reply = real_sglang("generate_start_len")
    reply["meta_info"] |= SPECULATED
    (routing,) = stored(tiny, reply)
    assert missing(routing) == list(range(30))
    np.testing.assert_array_equal(routing.experts[30:-1], sglang_reads(reply["meta_info"]))
