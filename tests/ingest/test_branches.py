"""Turns whose history differs from what is stored."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from routelake import ConflictError, InputError
from routelake.ingest import store_reply
from tests.ingest.http.servers import Engine
from tests.ingest.http.test_middleware import ask
from tests.ingest.samples import Sample, missing

FIRST = Sample.make(0, prompt=6, output=6)


def turn(seed, earlier, keep=None, new=3):
    """After `keep` tokens of an earlier turn, with routing of its own at every position."""
    history = (earlier.prompt + earlier.output)[:keep]
    sample = Sample.make(seed, prompt=len(history) + new)
    sample.prompt[: len(history)] = history
    return sample


def store(writer, sample, request_id="t", start=0, **options):
    [key] = store_reply(writer, sample.vllm(start=start), request_id=request_id, **{"branch": True} | options)
    return key


def assert_joins(routing, earlier, later, start):
    assert routing.token_ids.tolist() == later.prompt + later.output and routing.complete
    np.testing.assert_array_equal(routing.experts[:-1], np.concatenate([earlier[:start], later.experts[start:]]))
    np.testing.assert_array_equal(routing.logprobs[len(later.prompt) :], later.logprobs)


def test_without_the_option_a_changed_history_is_a_conflict(run):
    with run.writer() as writer:
        assert [store(writer, each, branch=False) for each in (FIRST, turn(1, FIRST, 8))] == ["t", "t"]
    with pytest.raises(ConflictError):
        run.get("t")


def test_a_history_that_is_kept_stays_under_its_id(run):
    second = turn(1, FIRST)
    with run.writer() as writer:
        assert [store(writer, each) for each in (FIRST, second, FIRST)] == ["t"] * 3
    assert_joins(run.get("t"), FIRST.experts, second, 11)


@pytest.mark.parametrize("flushed", [False, True])
def test_a_changed_history_takes_the_rows_that_it_shares_from_its_parent(run, flushed):
    with run.writer() as writer:
        store(writer, FIRST, branch=False)
        if flushed:
            writer.flush()
        key = store(writer, second := turn(1, FIRST, 8))
        assert store(writer, second) == key
    FIRST.check(run.get("t"))
    assert_joins(branch := run.get(key), FIRST.experts, second, 8)
    assert (branch.parent, branch.episode, run.request_ids()) == ("t", "t", ["t", key])
    assert np.flatnonzero(branch.sampled).tolist() == [6, 7, 11, 12, 13, 14]


@pytest.mark.parametrize("passes_keys", [False, True])
def test_later_turns_find_the_branch(run, passes_keys):
    second = turn(1, FIRST, 8)
    third = turn(2, second)
    fourth = turn(3, third, 20)
    with run.writer() as writer:
        keys = ["t"]
        for each in (FIRST, second, third, fourth):
            keys.append(store(writer, each, keys[-1] if passes_keys else "t"))
    assert keys[2] == keys[3] != keys[4] and len(keys[4]) == len(keys[2])
    rows = np.concatenate([FIRST.experts[:8], second.experts[8:], third.experts[14:]])
    assert_joins(run.get(keys[4]), rows, fourth, 20)


def test_another_process_goes_on_from_a_returned_key(run, lake):
    second = turn(1, FIRST, 8)
    with run.writer() as writer:
        store(writer, FIRST)
    with lake.run("r").writer() as writer:
        key = store(writer, second)
    with lake.run("r").writer() as writer:
        assert store(writer, turn(2, second), key) == key


def test_a_retry_keeps_the_row_that_sampled_its_first_token(run):
    retry = Sample.make(1, prompt=6, output=6)
    retry.prompt, retry.output[0] = FIRST.prompt, FIRST.output[0]
    with run.writer() as writer:
        key = [store(writer, each) for each in (FIRST, retry)][1]
    assert_joins(run.get(key), FIRST.experts, retry, 5)


def test_of_turns_that_fan_out_at_once_one_continues(run):
    samples = [turn(seed, FIRST) for seed in range(1, 7)]
    with run.writer() as writer, ThreadPoolExecutor(6) as pool:
        store(writer, FIRST)
        keys = list(pool.map(lambda sample: store(writer, sample), samples))
    assert keys.count("t") == 1 and len(set(keys)) == 6
    for routing, sample in zip(run.get_many(keys), samples, strict=True):
        assert routing.token_ids.tolist() == sample.prompt + sample.output and routing.valid[:-1].all()


def test_rows_that_neither_side_has_are_missing(run, caplog):
    second = turn(1, FIRST, 8, new=6)
    with run.writer() as writer:
        key = [store(writer, FIRST), store(writer, second, start=11)][1]
    assert missing(run.get(key)) == [8, 9, 10] and "before the start offset" in caplog.text
    np.testing.assert_array_equal(run.get(key).experts[11:-1], second.experts[11:])


@pytest.mark.parametrize("free", [lambda run: run.delete(["t"]), lambda run: run.rewind(0)])
def test_an_id_that_is_free_again_is_not_a_parent(run, free):
    with run.writer() as writer:
        store(writer, FIRST, step=1)
    free(run)
    other = Sample.make(5)
    with run.writer() as writer:
        assert store(writer, other, step=1) == "t"
    other.check(run.get("t"))


def test_a_reply_without_token_ids_is_refused(run):
    with run.writer() as writer, pytest.raises(InputError, match="return_token_ids"):
        store_reply(writer, FIRST.vllm() | {"prompt_token_ids": None}, request_id="t", branch=True)


def test_the_middleware_returns_a_branchs_key(run):
    headers, second, third = {"x-routelake-request-id": "t"}, turn(1, FIRST, 8), turn(2, FIRST, 7)
    replies = [ask(run, each.vllm(), headers=headers, branch=True).json() for each in (FIRST, second)]
    first, key = (reply["choices"][0]["routed_experts"]["request_id"] for reply in replies)
    assert first == "t"
    assert_joins(run.get(key), FIRST.experts, second, 8)

    engine = Engine(f"data: {json.dumps(third.sglang())}\n\ndata: [DONE]\n\n".encode())
    engine.kind = "text/event-stream"
    stream, _, comment = ask(run, engine, "/generate", headers, branch=True).content.partition(b": routelake-keys ")
    assert stream == engine.body
    assert_joins(run.get(*json.loads(comment)), FIRST.experts, third, 7)


def test_headers_and_files_take_the_parent_the_episode_and_the_attempt(run, cli, tmp_path):
    run.rewind(5)
    second = turn(1, FIRST, 8)
    ask(run, FIRST.vllm(), headers={"x-routelake-request-id": "a/t"})
    tags = {"parent": "a/t", "episode": "e", "attempt": "0"}
    ask(run, second.vllm("sent", 8), headers={f"x-routelake-{name}": value for name, value in tags.items()})
    record = {"request_id": "saved", "parent": "t", "episode": "e", "reply": second.vllm(start=8)}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    assert cli("ingest", tmp_path / "in.jsonl", "--run", "r", "--id-prefix", "a/", "--attempt", "0").status == 0
    for routing in run.get_many(["sent", "a/saved"]):
        assert (routing.parent, routing.episode, routing.attempt) == ("a/t", "e", 0)


def test_an_ingest_that_is_repeated_knows_turns_that_were_shared_or_cut(lake, cli, tmp_path):
    run, first = lake.create_run("shared", FIRST.shape, share_prefixes=True), Sample.make(0, prompt=200)
    sibling, later = Sample.make(1, prompt=200), turn(2, first)
    sibling.prompt, sibling.experts[:199] = first.prompt, first.experts[:199]
    records = [
        {"request_id": name, "reply": each.vllm()} for name, each in zip("aba", (first, sibling, later), strict=True)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    outputs = [cli("ingest", tmp_path / "in.jsonl", "--run", "shared").out for _ in range(2)]
    assert "Stored 3 sequences" in outputs[0] and "3 were there already" in outputs[1]
    sibling.check(run.get("b"))
