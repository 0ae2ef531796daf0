import json

import pytest

from tests.ingest.samples import Sample, stored

SAMPLE = Sample.make()
HANDOVER = {"kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False}}


def halves(unseen):
    """The prefill server samples another first token, and the decode server has `unseen` for the prompt."""
    prefill = Sample(SAMPLE.prompt, [SAMPLE.output[0] + 1], [-1.0], SAMPLE.experts[:5], SAMPLE.shape)
    decode = Sample.make()
    decode.experts[:4] = unseen
    return prefill.vllm(), decode.vllm()


def check(routing):
    SAMPLE.check(routing)
    assert routing.complete and routing.logprobs[5:].tolist() == SAMPLE.logprobs


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("unseen", [0, Sample.make(1).experts[:4]], ids=["zeros", "stale"])
def test_the_two_servers_replies_make_one_request(run, order, unseen):
    prefill, decode = halves(unseen)
    for reply in [prefill | HANDOVER, decode][::order]:
        stored(run, reply)
    check(run.get("r"))


def test_a_prefill_is_never_complete_and_its_decode_needs_no_warning(run, caplog):
    prefill, decode = halves(0)
    assert not stored(run, prefill, request={"kv_transfer_params": {"do_remote_decode": True}})[0].complete
    check(stored(run, decode)[0])
    assert not caplog.text


def test_a_decode_that_its_request_shows_serves_no_prompt_row(run):
    prefill, decode = halves(Sample.make(1).experts[:4])
    (alone,) = stored(run, decode, request=HANDOVER)
    assert not alone.complete and not alone.valid[:5].any()
    check(stored(run, prefill | HANDOVER)[0])


def test_they_can_be_ingested_twice(run, cli, tmp_path):
    prefill, decode = halves(Sample.make(1).experts[:4])
    (tmp_path / "in.json").write_text(json.dumps([{"request": HANDOVER, "reply": decode}, prefill | HANDOVER]))
    assert cli("ingest", tmp_path / "in.json", "--run", "r").status == 0
    check(run.get("r"))
    assert "2 were there already" in cli("ingest", tmp_path / "in.json", "--run", "r").out
