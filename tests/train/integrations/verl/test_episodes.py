import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from routelake.train.integrations.verl.episodes import MAX_APPENDED, Episode
from tests.train.samples import SHAPE, new_run


def episode():
    return Episode("u_0", {"attempt": 0, "step": 3})


def call(of, prompt, reply, media=()):
    request, tags = of.begin(prompt, media)
    of.end(request, reply)
    return tags["request_id"], tags.get("parent"), tags.get("start", 0)


def test_a_call_that_extends_another_is_its_next_turn():
    turns = episode()
    assert call(turns, [1, 2], [3, 4]) == ("u_0-0-0", None, 0)
    assert call(turns, [1, 2, 3, 4, 9], []) == ("u_0-0-0", None, 3)  # aborted, and so sent again
    assert call(turns, [1, 2, 3, 4, 9], [5]) == ("u_0-0-0", None, 3)
    assert turns.holder([1, 2], [3, 4, 9, 5, 9, 9], [1, 1, 0, 1, 0, 0]) == ("u_0-0-0", 6)


def test_a_retry_and_a_changed_history_are_branches():
    turns = episode()
    call(turns, [1, 2, 3], [4, 5])
    assert call(turns, [1, 2, 3], [4]) == ("u_0-0-1", "u_0-0-0", 2)
    assert call(turns, [1, 2, 3, 7, 8], [6]) == ("u_0-0-2", "u_0-0-0", 3)
    assert call(turns, [7, 7], [6]) == ("u_0-0-3", None, 0)
    assert turns.holder([1, 2, 3], [4], [1]) == ("u_0-0-1", 4)
    assert turns.holder([1, 2, 3], [4, 5], [1, 1]) == ("u_0-0-0", 5)


def test_a_call_that_failed_or_is_under_way_is_never_continued():
    turns = episode()
    call(turns, [1, 2], [3])
    turns.begin([1, 2, 3, 9])
    assert call(turns, [1, 2, 3, 9], [4]) == ("u_0-0-1", "u_0-0-0", 2)


def test_a_branch_that_no_engine_has_stored_holds_no_output():
    turns = episode()
    call(turns, [1, 2, 3], [4, 5, 6])
    turns.begin([1, 2, 3, 4, 9])  # it fails
    assert turns.holder([1, 2, 3], [4], [1]) == ("u_0-0-0", 4)


def test_the_same_tokens_for_another_image_share_nothing():
    turns, cat, dog = episode(), object(), object()
    call(turns, [1, 1], [2], [cat])
    assert call(turns, [1, 1, 2, 1], [3], [dog]) == ("u_0-0-1", None, 0)
    assert call(turns, [1, 1, 2, 1], [3], [cat, dog]) == ("u_0-0-0", None, 2)


def test_tokens_that_were_sampled_in_another_context_have_no_holder():
    turns, many = episode(), MAX_APPENDED + 1
    assert turns.holder([1], [2], [1]) == (None, 2)
    call(turns, [1, 2], [3])
    assert turns.holder([1, 2], [3, 0], [1, 1]) == ("u_0-0-0", 3)
    assert turns.holder([1, 2], [3] + [5] * many, [1] + [1] * many) == (None, 3 + many)
    assert turns.holder([1, 7], [3], [1]) == (None, 3)


def test_an_output_that_trains_nothing_needs_no_routing():
    assert episode().holder([1, 2], [0], [0]) == (None, 0)


def rows_of(tokens):
    """Routing that depends on all the tokens so far."""
    firsts = [hash(tuple(tokens[: at + 1])) % 15 for at in range(len(tokens) - 1)]
    return np.array(firsts, int).reshape(-1, 1, 1) + np.tile([0, 1], (SHAPE.num_moe_layers, 1))


_TOKENS = st.lists(st.integers(1, 2), max_size=3)
# Which history, the tokens cut from it and added to it, the reply, and whether an empty one came from an engine.
_CALLS = st.tuples(st.integers(0, 9), st.integers(0, 3), _TOKENS, _TOKENS, st.booleans())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(_CALLS, min_size=1, max_size=6))
@example([(0, 0, [1], [1, 1], True), (1, 1, [2], [], False), (2, 0, [], [1], True)])
@example([(0, 0, [1], [1, 1], True), (1, 1, [2], [], True), (2, 0, [2], [1], True), (3, 0, [2], [1], True)])
def test_whatever_a_loop_does_the_lake_has_each_replys_routing(calls):
    turns, run, histories, replies = episode(), new_run(), [[1, 2]], []
    with run.writer() as writer:
        for which, cut, added, reply, arrived in calls:
            history = histories[which % len(histories)]
            prompt = history[: max(len(history) - cut, 1)] + added
            request, tags = turns.begin(prompt)
            rows = rows_of(prompt + reply)[tags.get("start", 0) :]
            tokens = prompt + reply
            if reply or arrived:
                key = tags.pop("request_id")
                writer.append(key, tokens, rows if reply else rows * 0 - 1, prompt_tokens=len(prompt), **tags)
            turns.end(request, reply)
            histories.append(tokens)
            replies += [(prompt, reply)] if reply else []
    for prompt, reply in replies:
        key, count = turns.holder(prompt, reply, [1] * len(reply))
        routing = run.get(key)
        assert count == len(prompt + reply) and routing.complete and routing.valid[: count - 1].all()
        assert routing.token_ids[:count].tolist() == prompt + reply
        np.testing.assert_array_equal(routing.experts[: count - 1], rows_of(prompt + reply))
