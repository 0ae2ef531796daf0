import pytest

from routelake import InputError
from routelake.capture.engines.serving.tags import Tags
from routelake.capture.engines.sglang import keys


def stored_keys(tags, samples=1, one_reply=False):
    """In SGLang's order: a request for each prompt that fills the cache, and then each prompt's samples."""
    names = keys.Keys(tags, samples, one_reply)
    prompts = [*range(len(tags) if samples > 1 else 0), *(at for at in range(len(tags)) for _ in range(samples))]
    texts = [names.next(prompt, f"e{number}") for number, prompt in enumerate(prompts)]
    return [tags.request_id for text in texts if (tags := keys.tags_at_scheduler({"routelake": text}, False))]


@pytest.mark.parametrize(
    ("ids", "samples", "one_reply", "expected"),
    [
        ([None], 1, True, ["e0"]),
        (["a"], 1, True, ["a"]),
        (["a"], 2, False, ["a#0", "a#1"]),
        ([None, "b", None], 1, False, ["e0", "b", "e2"]),
        (["a", "a"], 1, False, ["a#0", "a#1"]),
        (["a", "b"], 2, False, ["a#0", "a#1", "b#0", "b#1"]),
        ([None, None], 2, False, ["e2#0", "e2#1", "e4#0", "e4#1"]),
        ([None, None], 2, True, ["e2#0", "e2#1", "e2#2", "e2#3"]),
    ],
)
def test_each_choice_has_its_own_key(ids, samples, one_reply, expected):
    assert stored_keys([Tags(request_id=each) for each in ids], samples, one_reply) == expected


def test_a_prompt_without_tags_is_left_out():
    assert stored_keys([None, Tags(request_id="b")], 2) == ["b#0", "b#1"]


def test_tags_survive_the_way_to_the_scheduler():
    body = {"text": "x", "routelake": {"step": 2, "group": "g", "labels": {"é": '"'}, "final": False, "start": 4}}
    text = keys.Keys([keys.take_from_body(body)], 1, False).next(0, "e")
    expected = Tags(request_id="e", step=2, group="g", labels={"é": '"'}, final=False, start=4)
    assert (keys.tags_at_scheduler({"routelake": text}, True), body) == (expected, {"text": "x"})


def test_a_request_that_passed_no_front_end_of_ours_is_stored_unless_only_tagged_ones_are():
    assert (keys.tags_at_scheduler(None, False), keys.tags_at_scheduler({"other": 1}, True)) == (Tags(), None)


@pytest.mark.parametrize(
    "body",
    [
        {"routelake": "{"},
        {"routelake": []},
        {"custom_params": {"routelake": {"step": -1}}},
        {"sampling_params": [{}, {"custom_params": {"routelake": '{"id": "a"}'}}]},
    ],
)
def test_bad_tags_are_refused_wherever_a_body_has_them(body):
    with pytest.raises(InputError):
        keys.take_from_body(body)
