import numpy as np
import pytest

import routelake
from routelake import ConflictError
from tests.lake.common import SHAPE, files_in, put, rows, tokens


@pytest.fixture
def run(tmp_path):
    return routelake.Lake(tmp_path).create_run("run", SHAPE)


def test_a_prompt_from_one_writer_and_the_rest_from_another_make_one_request(run):
    decode = put(run, "a", 12, seed=1, start=5, prompt_tokens=5)
    prefill = put(run, "a", 6, seed=2, prompt_tokens=5, final=False)
    routing = run.get("a")
    np.testing.assert_array_equal(routing.experts[:11], np.concatenate([prefill, decode]))
    assert routing.complete


def test_a_turn_that_resends_the_history_under_new_weights_changes_nothing_before_it(run):
    second = put(run, "a", 10, seed=2, prompt_tokens=8, logprobs=[-9.0] * 10, policy_version=2, step=2)
    first = put(run, "a", 5, seed=1, prompt_tokens=3, logprobs=[-1.0, -2.0], policy_version=1, step=1)
    routing = run.get("a")
    np.testing.assert_array_equal(routing.experts[:9], np.concatenate([first, second[4:]]))
    assert routing.policy_version.tolist() == [1] * 4 + [2] * 6
    assert routing.logprobs.tolist() == [-9, -9, -9, -1, -2, -9, -9, -9, -9, -9]
    assert np.flatnonzero(routing.phase == "response").tolist() == [3, 4, 8, 9]
    assert routing.step == 2


def test_a_retry_from_a_later_writer_changes_nothing(run):
    first = put(run, "a", seed=0, step=1)
    for seed in range(1, 6):
        put(run, "a", seed=seed, step=2)
    np.testing.assert_array_equal(run.get("a").experts[:5], first)
    assert run.get("a").step == 1


def test_a_request_is_open_again_while_a_later_turn_is_not_final(run):
    put(run, "a", 4, group="g", labels={"kept": "1", "changed": "1"})
    put(run, "a", 8, start=3, final=False, labels={"changed": "2"})
    assert not run.get("a").complete
    put(run, "a", 8, start=7, finish_reason="abort")
    routing = run.get("a")
    assert (routing.complete, routing.finish_reason, routing.group) == (True, "abort", "g")
    assert routing.labels == {"kept": "1", "changed": "2"}


@pytest.mark.parametrize(
    ("start", "message"), [(0, "at position 2, which is token 102 in one and 7"), (4, "positions 0 to 3")]
)
def test_a_rewritten_history_is_a_conflict_of_that_request_alone(run, tmp_path, start, message):
    first, _ = put(run, "a", 5), put(run, "b", 5)
    with run.writer() as writer:
        writer.append("a", [100, 101, 7, 103, 104, 105, 106], rows(6 - start, seed=1), start=start)
    for _ in ("as written", "compacted"):
        with pytest.raises(ConflictError, match=f"request 'a' .*{message}"):
            run.get("a", positions=slice(5, None))
        one, two = run.segments("a")
        np.testing.assert_array_equal(one.experts[:4], first)
        np.testing.assert_array_equal(two.experts[:-1], rows(6 - start, seed=1))
        assert (two.start, run.get("b").complete) == (start, True)
        statuses = routelake.connect(tmp_path).sql("SELECT status FROM requests ORDER BY request_id").fetchall()
        assert statuses == [("conflict",), ("complete",)]
        run.compact()


def test_segments_are_compared_through_their_hashes_while_the_first_is_absent(run):
    put(run, "same", 6, start=3), put(run, "same", 9, start=5), put(run, "other", 6, start=3)
    with run.writer() as writer:
        writer.append("other", [0, *tokens(9)[1:]], rows(3), start=5)
    assert run.get("same").valid.sum() == 5
    with pytest.raises(ConflictError):
        run.get("other")


def test_two_hundred_turns_take_bytes_in_proportion_to_their_tokens(tmp_path):
    def stored(turns):
        run, experts = routelake.Lake(tmp_path / str(turns)).create_run("run", SHAPE), rows(50 * turns)
        with run.writer() as writer:
            for start in range(0, 50 * turns, 50):
                writer.append("a", tokens(start + 51), experts[start : start + 50], start=start)
        np.testing.assert_array_equal(run.get("a").experts[:-1], experts)
        return sum(path.stat().st_size for path in files_in(tmp_path / str(turns)))

    assert stored(200) < 2.1 * stored(100)


def test_annotations_come_from_any_writer_at_any_time_and_the_latest_counts(run):
    with run.writer() as writer:
        writer.annotate("a", reward=0.0, length=3)
        writer.annotate("a", length=4)
        with pytest.raises(routelake.InputError, match="reward must be a number"):
            writer.annotate("a", reward="high")
    assert run.request_ids() == []
    put(run, "a")
    with run.writer() as writer:
        writer.annotate("a", reward=1.0)
    assert run.get("a").annotations == {"reward": 1.0, "length": 4.0}
