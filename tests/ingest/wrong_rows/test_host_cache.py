import json

import numpy as np
import pytest

from tests.ingest.samples import DATA, Sample, missing, real_sglang, stored

DAMAGED = ["host_hit", "host_hit_again"]


def check_damaged(run, name):
    routing, truth = run.get(real_sglang(name)["meta_info"]["id"]), np.load(DATA / "sglang" / f"{name}.npy")
    assert missing(routing) == list(range(33))
    np.testing.assert_array_equal(np.sort(routing.experts[33:-1]), np.sort(truth[33:]))


def test_a_host_hit_and_a_later_hit_on_its_prefix_are_missing_through_any_writer(lake, tiny, caplog):
    for name in DAMAGED:
        stored(lake.run("tiny"), real_sglang(name))
        check_damaged(tiny, name)
    assert "33 rows were stored as missing (SGLang's host cache)" in caplog.text


def test_the_option_holds_from_the_first_reply(tiny):
    stored(tiny, real_sglang("host_hit_again"), host_cache=True)
    check_damaged(tiny, "host_hit_again")


def test_cached_rows_are_kept_where_an_earlier_reply_computed_them(tiny):
    names = ["generate", "host_hit", "generate_prefix_hit", "weights_old_prefix"]
    lost = [len(missing(stored(tiny, real_sglang(name))[0])) for name in names]
    assert lost == [0, 33, 0, 14]


def hit(sample, name, device=0, host=0, **meta):
    reply = sample.sglang(name)
    details = {"device": device, "host": host}
    reply["meta_info"] |= {"cached_tokens": device + host, "cached_tokens_details": details, **meta}
    return reply


def test_proof_is_for_the_same_tokens_only(run):
    first, other = Sample.make(), Sample.make()
    other.prompt[2] += 1
    stored(run, hit(first, "first"))
    assert missing(stored(run, hit(other, "other", host=4))[0]) == [2, 3]


def test_a_damaged_row_is_known_again_past_the_hit(run):
    sample = Sample.make()
    stored(run, hit(sample, "long", device=1, host=4))
    assert missing(stored(run, hit(sample, "short", device=3))[0]) == [0, 1, 2, 3, 4]


def test_a_hit_of_unknown_length_costs_the_prompt(run):
    uncounted, retracted = Sample.make(0).sglang_chat("a"), hit(Sample.make(1), "b", num_retractions=1)
    del uncounted["usage"]["prompt_tokens_details"]
    assert [missing(each) for each in stored(run, [uncounted, retracted], host_cache=True)] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("details", [{"device": 0, "host": 3}, {"device": 3, "host": 0, "storage": 0}])
def test_the_openai_routes_show_it_in_sglext(run, details):
    reply = Sample.make().sglang_chat()
    reply["sglext"]["cached_tokens_details"] = details
    Sample.make().check_all_but(stored(run, reply)[0], range(3))


def test_in_files_the_order_does_not_matter(tiny, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(real_sglang(name)) for name in DAMAGED[::-1]))
    result = cli("ingest", tmp_path / "in.jsonl", "--run", "tiny")
    assert result.status == 0 and "66 rows were stored as missing (SGLang's host cache)" in result.err
    for name in DAMAGED:
        check_damaged(tiny, name)
    assert "2 were there already" in cli("ingest", tmp_path / "in.jsonl", "--run", "tiny").out


def test_a_later_ingest_learns_it_from_the_run(tiny, cli, monkeypatch):
    for name in DAMAGED:
        monkeypatch.setattr("routelake.ingest.wrong_rows.row_checker._checkers", {})  # as in a new process
        assert cli("ingest", DATA / "sglang" / f"{name}.json", "--run", "tiny").status == 0
        check_damaged(tiny, name)
