"""The plugins' `branch` option, without an engine."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import StreamingResponse

from routelake.capture.engines.serving.branches import Branches
from routelake.capture.engines.serving.key_header import KeyHeader, note_key
from routelake.capture.engines.serving.tags import Tags
from routelake.errors import InputError


def serve(branches, prompt, output, media=(), **tags):
    turn = branches.begin(Tags(**{"request_id": "t"} | tags), prompt, repr((prompt, output)), media)
    branches.end(turn, output)
    return turn.tags


@pytest.fixture
def branches():
    branches = Branches()
    assert serve(branches, [1, 2, 3], [4, 5, 6]) == Tags(request_id="t", episode="t")
    return branches


def test_a_kept_history_continues_its_request(branches):
    assert serve(branches, [1, 2, 3, 4, 5, 6, 7], [8], start=5) == Tags(request_id="t", episode="t", start=5)


def test_a_changed_history_branches_where_it_differs_whatever_start_the_caller_gave(branches):
    branch = serve(branches, [1, 2, 3, 4, 9, 9, 9], [8], start=5)
    assert (branch.parent, branch.start, branch.episode, branch.request_id[:2]) == ("t", 4, "t", "t~")
    for given in ("t", branch.request_id):
        later = serve(branches, [1, 2, 3, 4, 9, 9, 9, 8, 7], [1, 1], request_id=given)
        assert (later.request_id == branch.request_id) == (given == "t")  # the second is a retry of the first
    assert (later.parent, later.start) == (branch.request_id, 8)


def test_of_turns_that_run_at_once_one_continues(branches):
    turns = [branches.begin(Tags(request_id="t"), [1, 2, 3, 4, 5, 6, 7], name).tags for name in "abc"]
    assert [(each.parent, each.start) for each in turns] == [(None, 0), ("t", 5), ("t", 5)]
    assert len({each.request_id for each in turns}) == 3


def test_a_turn_that_sampled_nothing_lends_no_rows(branches):
    serve(branches, [1, 2, 3, 4, 5, 6, 7, 8, 9], [])
    assert serve(branches, [1, 2, 3, 4, 5, 6, 7, 8, 0, 0], [1]).start == 5


@pytest.mark.parametrize(
    ("first", "second", "expected"), [("cat", "cat", (None, 0)), ("cat", "dog", ("t", 2)), (None, None, ("t", 2))]
)
def test_another_image_behind_the_same_tokens_is_a_changed_history(first, second, expected):
    branches = Branches()
    serve(branches, [1, 2, 9, 9, 9, 3], [4, 5], [(2, first)])
    later = serve(branches, [1, 2, 9, 9, 9, 3, 4, 5, 6], [7], [(2, second)])
    assert (later.parent, later.start) == expected


def test_a_refused_turn_leaves_no_trace(branches):
    for name in ("t", "new"):
        branches.withdraw(branches.begin(Tags(request_id=name), [1, 2, 3, 4, 5, 6, 7, 7, 7], "too long"))
        assert serve(branches, [1, 2, 3, 4, 5, 6, 8], [9], request_id=name) == Tags(request_id=name, episode=name)


def test_a_start_past_the_prompt_is_refused_and_leaves_the_id_free(branches):
    with pytest.raises(InputError, match="only 3 tokens"):
        serve(branches, [1, 2, 3], [4], request_id="new", start=4)
    assert serve(branches, [1, 2, 3], [4], request_id="new").request_id == "new"


def test_another_attempt_begins_afresh(branches):
    assert serve(branches, [7, 7], [8], attempt=1).request_id == "t"


def test_a_stream_that_begins_early_gets_its_keys_in_a_header():
    async def events():
        yield "created "
        for key in ("ü~1", None):
            note_key(key)
        yield "sampled"

    async def post():
        transport = httpx.ASGITransport(KeyHeader(StreamingResponse(events())))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post("http://127.0.0.1/")

    reply = asyncio.run(post())
    assert (reply.text, json.loads(reply.headers["x-routelake-keys"])) == ("created sampled", ["ü~1"])
