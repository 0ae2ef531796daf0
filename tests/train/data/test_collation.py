import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from routelake import InputError, ModelShape
from routelake.train import Collator, collate
from tests.train.samples import SHAPE, content, new_run, routings

LENGTHS = (7, 1, 12, 3)
REQUESTS = routings(LENGTHS, gaps={2: slice(4, 6)})


def by_hand(layout, max_length, multiple, rank, size):
    """Rows of (request, position), with None for padding."""
    sequences = [[(n, p) for p in range(length)][:max_length] for n, length in enumerate(LENGTHS)]
    longest, rows = max(map(len, sequences)), []
    for sequence in sequences:
        width = len(sequence) if layout == "packed" else longest
        while width % multiple or (size > 1 and width % (2 * size)):
            width += 1
        padding = [None] * (width - len(sequence))
        row = padding + sequence if layout == "left" else sequence + padding
        if size > 1:
            row = [cell for n, cell in enumerate(row) if n * 2 * size // width in (rank, 2 * size - 1 - rank)]
        rows.append(row)
    return [[cell for row in rows for cell in row]] if layout == "packed" else rows


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from(["right", "left", "packed"]),
    st.none() | st.integers(1, 13),
    st.integers(1, 5),
    st.sampled_from([(0, 1), (0, 2), (1, 2), (0, 3), (2, 3)]),
)
def test_tokens_and_routing_are_cut_and_placed_together(layout, max_length, multiple, context_parallel):
    options = {"layout": layout, "max_length": max_length, "pad_to_multiple_of": multiple, "pad_token_id": 1}
    batch = collate(REQUESTS, **options, context_parallel=context_parallel)
    rows = by_hand(layout, max_length, multiple, *context_parallel)
    assert batch.input_ids.shape == (len(rows), len(rows[0]))
    gaps = {}
    for at in np.ndindex(*batch.input_ids.shape):
        assert len(set(batch.experts[at][0].tolist())) == SHAPE.top_k
        if rows[at[0]][at[1]] is None:
            assert (batch.input_ids[at], batch.targets[at]) == (1, -100)
            assert batch.padding_mask[at] and not batch.valid[at] and not batch.sampled[at]
            continue
        number, position = rows[at[0]][at[1]]
        tokens, experts, logprobs = content(f"r{number}", LENGTHS[number])
        assert (batch.input_ids[at], batch.position_ids[at]) == (tokens[position], position)
        assert (batch.logprobs[at], batch.sampled[at]) == (logprobs[position], position >= 2)
        assert not batch.padding_mask[at]
        in_gap = number == 2 and position in (4, 5)
        if in_gap:
            gaps.setdefault("r2", position)
        assert batch.valid[at] == (position < len(experts) and not in_gap)
        if batch.valid[at]:
            assert batch.experts[at].tolist() == experts[position].tolist()
        has_target = 2 <= position + 1 < len(tokens[:max_length])
        expected = (tokens[position + 1], logprobs[position + 1]) if has_target else (-100, 0)
        assert (batch.targets[at], batch.target_logprobs[at]) == expected
    assert batch.gaps == gaps


def test_the_default_is_padded_on_the_right():
    batch = collate(routings([3, 2]))
    assert batch.attention_mask.tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch.valid.tolist() == [[True, True, False], [True, False, False]]
    assert (batch.request_ids, batch.lengths, batch.layers) == (("r0", "r1"), (3, 2), (1, 2, 3))


def test_packing_gives_boundaries_over_all_ranks_and_no_mask():
    plain = collate(REQUESTS, layout="packed")
    assert (plain.cu_seqlens.tolist(), plain.cu_seqlens.dtype) == ([0, 7, 8, 20, 23], torch.int32)
    assert (plain.attention_mask, plain.max_seqlen) == (None, 12)
    sliced = collate(REQUESTS, layout="packed", context_parallel=(1, 2))
    assert (sliced.cu_seqlens.tolist(), sliced.lengths) == ([0, 8, 12, 24, 28], LENGTHS)
    assert sliced.position_ids.tolist() == [[2, 3, 4, 5, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2]]


def test_a_read_of_some_positions_keeps_their_numbers():
    batch = collate(routings([9], positions=slice(4, 7), gaps={0: 6}))
    assert (batch.position_ids.tolist(), batch.gaps) == ([[4, 5, 6]], {"r0": 6})


@pytest.mark.parametrize(
    ("num_experts", "top_k", "dtype"), [(128, 8, torch.int8), (256, 8, torch.int16), (512, 22, torch.int16)]
)
def test_ids_are_signed_and_as_narrow_as_the_highest_allows(num_experts, top_k, dtype):
    run = new_run(shape=ModelShape(1, num_experts, top_k))
    highest = list(range(num_experts - top_k, num_experts))
    with run.writer() as writer:
        writer.append("r", [5, 6], [[highest]])
    batch = collate([run.get("r")]).to("cpu")
    assert (batch.experts.dtype, batch.experts[0, 0, 0].tolist()) == (dtype, highest)


def test_padding_is_spread_over_all_experts():
    batch = collate(routings([2, 162]))
    counts = batch.experts[batch.padding_mask][:, 0].flatten().long().bincount()
    assert counts.tolist() == [20] * 16


def test_a_collator_and_its_batch_survive_a_pickle():
    batch = pickle.loads(pickle.dumps(Collator(layout="left")))(REQUESTS)
    assert torch.equal(pickle.loads(pickle.dumps(batch)).experts, collate(REQUESTS, layout="left").experts)


@pytest.mark.parametrize(
    ("requests", "options", "message"),
    [
        ([], {}, "one or more Routing"),
        (REQUESTS[0], {}, "one or more Routing"),
        (["r0"], {}, "one or more Routing"),
        (REQUESTS + routings([4], layers=[1]), {}, r"has layers \[1\]"),
        (REQUESTS, {"layout": "middle"}, "layout must be"),
        (REQUESTS, {"max_length": 0}, "max_length"),
        (REQUESTS, {"pad_token_id": None}, "pad_token_id"),
        (REQUESTS, {"context_parallel": (2, 2)}, "rank of context_parallel"),
        (REQUESTS, {"context_parallel": 2}, "a pair"),
    ],
)
def test_bad_input_is_named(requests, options, message):
    with pytest.raises(InputError, match=message):
        collate(requests, **options)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(st.booleans(), min_size=14, max_size=14), min_size=4, max_size=4))
def test_like_a_mask_each_token_lands_where_the_trainer_has_it(mask):
    batch = collate(REQUESTS, like=torch.tensor(mask).long(), pad_token_id=1)
    assert batch.attention_mask.bool().tolist() == mask
    assert batch.gaps == ({"r2": 4} if sum(mask[2]) > 4 else {})
    assert not batch.valid[batch.padding_mask].any() and (batch.input_ids[batch.padding_mask] == 1).all()
    for row, length in enumerate(LENGTHS):
        token_ids, experts, _ = content(f"r{row}", length)
        for position, column in enumerate(np.flatnonzero(mask[row])):
            recorded = position < length - 1 and (row, position) not in [(2, 4), (2, 5)]
            assert batch.position_ids[row, column] == position
            assert batch.input_ids[row, column] == (token_ids[position] if position < length else -1)
            assert batch.valid[row, column] == recorded
            assert not recorded or batch.experts[row, column].tolist() == experts[position].tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"like": torch.ones(3, 5)}, "a row for each of 4 requests"),
        ({"like": torch.ones(4, 1, 5, 5)}, "a row for each of 4 requests"),
        ({"like": torch.full((4, 5), 7)}, "1 on tokens and 0 on padding"),
        ({"like": torch.ones(4, 5), "layout": "packed"}, "no other option"),
    ],
)
def test_like_refuses_what_is_no_mask_of_these_requests(options, cause):
    with pytest.raises(InputError, match=cause):
        collate(REQUESTS, **options)
