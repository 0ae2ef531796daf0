import numpy as np
import pytest
import torch

from routelake.kernels.layout import BAD_WORD, IGNORE, SUSPEND, Layout, new_control
from routelake.kernels.step import StepTokens
from routelake.lake.format.packing import pack
from routelake.lake.shape import ModelShape
from tests.kernels.common import DEVICE, SHAPES, both, on_device, random_ids

pytestmark = both
SMALL = Layout(5, 16, 4)
UNTOUCHED = 0x5A5A5A5A


class Step:
    """A random step, and the table that the lake's own packing says it must leave."""

    def __init__(self, layout=SMALL, num_tokens=7, dtype=torch.int64):
        rng = np.random.default_rng(0)
        self.layout = layout
        self.experts = random_ids(rng, num_tokens, layout)
        self.ids = [on_device(self.experts[:, layer], dtype) for layer in range(layout.num_layers)]
        self.slots = rng.permutation(2 * num_tokens + 1)[:num_tokens]
        token_ids, positions = rng.integers(0, 2**31, num_tokens), rng.integers(0, 2**20, num_tokens)
        self.tokens = StepTokens(*(on_device(column, dtype) for column in (self.slots, token_ids, positions)))
        self.table = layout.new_table(2 * num_tokens + 1, DEVICE).fill_(UNTOUCHED)
        self.control = new_control(DEVICE)
        self.control[1] = 2**40
        self.expected = self.table.cpu().numpy().copy()
        shape = ModelShape(layout.num_layers, layout.num_experts, layout.top_k)
        self.expected[self.slots, :-2] = pack(self.experts, shape).T
        self.expected[self.slots, -2] = (positions + 1) * 2**32 + token_ids
        self.expected[self.slots, -1] = 2**40

    def check(self, kernels):
        kernels.scatter_step(self.layout, self.table, self.control, self.tokens, self.ids)
        np.testing.assert_array_equal(self.table.cpu().numpy(), self.expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_packed_as_the_lake_packs_it(kernels, name, dtype):
    Step(SHAPES[name], 5, dtype).check(kernels)


@pytest.mark.parametrize("num_tokens", [0, 1, 33, 517])
def test_any_number_of_tokens_is_written(kernels, num_tokens):
    Step(num_tokens=num_tokens).check(kernels)


STRIDED = {
    "extra columns": lambda ids, layer: torch.cat([ids, ids + 99], 1)[:, : ids.shape[1]],
    "transposed": lambda ids, layer: ids.T.contiguous().T,
    "unaligned": lambda ids, layer: torch.cat([ids.new_zeros(1), ids.flatten()])[1:].view_as(ids),
    "mixed strides": lambda ids, layer: ids.T.contiguous().T if layer % 2 else ids,
    "mixed types": lambda ids, layer: ids.int() if layer % 2 else ids,
    "int16": lambda ids, layer: ids.short(),
    "uint8": lambda ids, layer: ids.byte(),
}


@pytest.mark.parametrize("kind", STRIDED)
def test_ids_may_have_any_strides_and_integer_type(kernels, kind):
    Step(SHAPES["granite"]).check(kernels)  # first, so that a binary made for dense ids would be reused by mistake
    step = Step(SHAPES["granite"])
    step.ids = [STRIDED[kind](ids, layer) for layer, ids in enumerate(step.ids)]
    step.check(kernels)


def test_slots_tokens_and_positions_may_be_strided(kernels):
    step = Step()
    columns = torch.stack([step.tokens.kv_slots, step.tokens.token_ids, step.tokens.positions], 1)
    step.tokens = StepTokens(*columns.unbind(1))
    step.check(kernels)


@pytest.mark.parametrize("padding", [-1, 15, 2**40])
def test_a_slot_outside_the_table_writes_nothing(kernels, padding):
    step = Step()
    step.tokens.kv_slots[2] = padding
    step.expected[step.slots[2]] = UNTOUCHED
    step.check(kernels)


def test_tokens_beyond_the_count_write_nothing(kernels):
    step = Step(num_tokens=8)
    step.tokens = StepTokens(step.tokens.kv_slots, step.tokens.token_ids, step.tokens.positions, on_device([5]))
    step.expected[step.slots[5:]] = UNTOUCHED
    step.check(kernels)


@pytest.mark.parametrize("expert", [-1, 16, 256 + 3, 2**32 + 3])
def test_an_id_out_of_range_is_marked_and_not_narrowed(kernels, expert):
    step = Step()
    step.ids[3][4, 1] = expert
    step.expected[step.slots[4], 3] = BAD_WORD
    step.check(kernels)


def test_a_dummy_step_touches_nothing(kernels):
    step = Step()
    step.control[0] = IGNORE
    step.expected[:] = UNTOUCHED
    step.check(kernels)


def test_a_suspended_step_only_empties_its_slots(kernels):
    step = Step()
    step.control[0] = SUSPEND
    step.expected[:, :-2] = UNTOUCHED
    step.expected[step.slots, -2] = 0
    step.check(kernels)


def test_one_launch_per_layer_gives_the_same_table_and_tags_it_last(kernels):
    step = Step(SHAPES["top-22"])
    for layer, ids in enumerate(step.ids):
        assert (step.table[:, -2] == UNTOUCHED).all()
        kernels.scatter_step(step.layout, step.table, step.control, step.tokens, [ids], layer)
    np.testing.assert_array_equal(step.table.cpu().numpy(), step.expected)
