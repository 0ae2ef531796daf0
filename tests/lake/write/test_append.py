import numpy as np
import pytest

import routelake
from routelake import InputError, ModelShape
from tests.lake.common import SHAPE, put, rows, tokens

SHAPES = {
    "granite": ModelShape(24, 32, 8),
    "mixtral": ModelShape(32, 8, 2),
    "ernie": ModelShape(28, 64, 6, range(1, 28)),
    "qwen3-235b": ModelShape(94, 128, 8),
    "deepseek-v3": ModelShape(61, 256, 8, range(3, 61)),
    "kimi-k2": ModelShape(61, 384, 8, range(1, 61)),
    "qwen3-next": ModelShape(48, 512, 10),
    "top-22": ModelShape(4, 512, 22),
    "top-1": ModelShape(2, 2, 1),
}


def changed(experts, index, value):
    experts[index] = value
    return experts


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_shape_comes_back_exactly_up_to_its_highest_expert(tmp_path, shape):
    run = routelake.Lake(tmp_path).create_run("run", shape)
    experts = changed(rows(20, shape), 7, shape.num_experts - 1 - np.arange(shape.top_k))
    with run.writer() as writer:
        writer.append("a", tokens(21), experts)
    routing = run.get("a")
    assert routing.experts.dtype == (np.uint8 if shape.num_experts <= 256 else np.uint16)
    np.testing.assert_array_equal(routing.experts[:20], experts)
    assert routing.valid.tolist() == [True] * 20 + [False]
    assert run.verify().ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experts": rows(3)}, "6 tokens from start=0 need 5 rows"),
        ({"experts": rows(7)}, "not 7"),
        ({"experts": rows(5)[:, :2]}, r"shape \[rows, 3, 2\]"),
        ({"experts": rows(5)[:, :, 0]}, r"not \[5, 3\]"),
        ({"experts": rows(5).astype(float)}, "integers, not float64"),
        ({"experts": None}, "integers, not object"),
        ({"experts": [[[0, 1]], [[0]]]}, "not a rectangular array"),
        ({"experts": changed(rows(5), (3, 1, 0), 8)}, "position 3, layer 1: expert id 8 is outside 0 to 7"),
        ({"experts": changed(rows(5), (3, 1, 0), 257)}, "expert id 257"),
        ({"experts": changed(rows(5), (4, 2), -1)}, "position 4, layer 2: expert id -1 .* all -1"),
        (
            {"experts": changed(rows(3), (1, 2), 5), "start": 2},
            r"position 3, layer 2: an expert is repeated in \[5, 5\]",
        ),
        ({"experts": changed(rows(5), (slice(None), 1), 0)}, "position 0, layer 1: .* captured nothing"),
        ({"token_ids": []}, "at least one token"),
        ({"token_ids": [tokens(6)]}, r"shape \[1, 6\]"),
        ({"token_ids": [1, 2, -100, 3, 4, 5]}, "token id -100 at position 2"),
        ({"token_ids": list("abcdef")}, "must hold integers"),
        ({"start": 9}, "start=9 is past the 6 tokens"),
        ({"start": -1}, "start must be at least 0"),
        ({"prompt_tokens": 7}, "prompt_tokens must be at most 6"),
        ({"logprobs": [0.0] * 5, "prompt_tokens": 2}, r"length 6 \(all tokens\) or 4 \(the response\)"),
        ({"step": 1.5}, "step must be an integer"),
        ({"policy_version": [1, 2]}, "one for each of 5 rows"),
        ({"labels": {"a": ["b"]}}, "label 'a' must be text"),
        ({"labels": {"a": "\ud800"}}, "not valid Unicode"),
        ({"final": "no"}, "final must be True or False"),
    ],
)
def test_a_bad_append_names_the_request_and_the_cause_and_stores_nothing(run, arguments, message):
    with run.writer() as writer:
        writer.append("good", tokens(6), rows(5))
        with pytest.raises(InputError, match=f"request 'bad': .*{message}"):
            writer.append("bad", **{"token_ids": tokens(6), "experts": rows(5)} | arguments)
    assert run.request_ids() == ["good"]


@pytest.mark.parametrize("top_k", [2, 3, 8, 10])
def test_a_repeat_is_found_between_any_two_slots_far_into_a_request(tmp_path, top_k):
    shape = ModelShape(2, 16, top_k)
    experts = rows(40_000 // top_k * 2, shape)
    with routelake.Lake(tmp_path).create_run("run", shape).writer() as writer:
        for first, second in zip(*np.triu_indices(top_k, 1), strict=True):
            bad = changed(experts.copy(), (-2, 1, first), experts[-2, 1, second])
            with pytest.raises(InputError, match=f"position {len(bad) - 2}, layer 1"):
                writer.append("a", None, bad)


def test_dense_layers_keep_the_numbers_of_the_others(tmp_path):
    shape = SHAPES["deepseek-v3"]
    run, experts = routelake.Lake(tmp_path).create_run("run", shape), rows(4, shape)
    with_dense = np.concatenate([np.zeros((4, 3, 8), int), experts], axis=1)
    with run.writer() as writer:
        writer.append("a", tokens(5), with_dense)
        with pytest.raises(InputError, match="layer 0: a dense layer holds routing"):
            writer.append("b", tokens(5), with_dense[:, ::-1])
    np.testing.assert_array_equal(run.get("a", layers=[3]).experts[:4, 0], with_dense[:, 3])
    with pytest.raises(InputError, match="layer 2 has no routing"):
        run.get("a", layers=[2])


def test_missing_rows_read_as_spread_filler_and_never_as_expert_zero(run):
    with run.writer() as writer:
        writer.append("a", tokens(41), changed(rows(40), slice(4, None), -1))
    routing = run.get("a")
    assert routing.valid.tolist() == [True] * 4 + [False] * 37
    filler = routing.experts[4:40]
    assert (filler[..., 0] != filler[..., 1]).all()
    assert set(np.bincount(filler[:, 0].ravel())) == {9}


def test_a_request_with_no_rows_at_all_is_stored_with_nothing_valid(run):
    with run.writer() as writer:
        writer.append("one", [7], [])
        writer.append("tail", tokens(4), rows(0), start=3)
    one, tail = run.get_many(["one", "tail"])
    assert (one.token_ids.tolist(), one.valid.tolist(), one.complete) == ([7], [False], True)
    assert (tail.token_ids.tolist(), tail.valid.any(), tail.complete) == ([-1, -1, -1, 103], False, False)


def test_a_teacher_forced_pass_has_a_row_for_the_last_token(run):
    with run.writer() as writer:
        writer.append("a", tokens(5), rows(5))
    assert run.get("a").valid.all()


def test_a_source_without_token_ids_reads_as_minus_one(run):
    with run.writer() as writer:
        writer.append("a", None, rows(3))
    assert run.get("a").token_ids.tolist() == [-1] * 4


def test_the_callers_arrays_may_be_reused_at_once(run):
    ids, experts = tokens(6).astype(np.int32), rows(5).astype(np.uint8)
    with run.writer() as writer:
        writer.append("a", ids, experts)
        ids[:], experts[:] = 0, 0
    np.testing.assert_array_equal(run.get("a").experts[:5], rows(5))
    np.testing.assert_array_equal(run.get("a").token_ids, tokens(6))


def test_strided_arrays_and_tensors_are_taken(run):
    import torch

    logprobs = torch.full((6,), -0.5, dtype=torch.bfloat16, requires_grad=True)
    with run.writer() as writer:
        writer.append("a", torch.arange(6), torch.tensor(rows(5).T.copy()).permute(2, 1, 0), logprobs=logprobs)
        writer.annotate("a", reward=torch.tensor(2.0))
    routing = run.get("a")
    np.testing.assert_array_equal(routing.experts[:5], rows(5))
    assert (routing.logprobs.tolist(), routing.annotations) == ([-0.5] * 6, {"reward": 2.0})


def test_logprobs_of_the_response_alone_line_up_with_its_tokens(run):
    put(run, "a", 5, prompt_tokens=3, logprobs=[-1.0, -2.0])
    routing = run.get("a")
    np.testing.assert_array_equal(routing.logprobs, [np.nan, np.nan, np.nan, -1, -2])
    assert routing.phase.tolist() == ["prompt"] * 3 + ["response"] * 2


@pytest.mark.parametrize(
    ("given", "read"),
    [(3, [3] * 4), ("12", [12] * 4), ("ckpt-a", [-1] * 4), (None, [-1] * 4), ([-1, 1, 2], [-1, 1, 2, 2])],
)
def test_a_policy_version_is_a_number_a_text_or_one_for_each_row(run, given, read):
    put(run, "a", 4, policy_version=given)
    assert run.get("a").policy_version.tolist() == read


def test_a_run_that_keeps_no_order_stores_sorted_sets(tmp_path):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE, keep_order=False)
    experts = put(run, "a", 30)
    np.testing.assert_array_equal(run.get("a").experts[:29], np.sort(experts))
