import numpy as np
import pytest

from routelake.kernels import finish
from routelake.kernels.finish import SPAN_FIELDS
from routelake.kernels.layout import BAD_WORD, RECORD, Layout, new_control
from routelake.lake.format.packing import pack
from routelake.lake.shape import ModelShape
from tests.kernels.common import DEVICE, SHAPES, both, on_device, random_ids

pytestmark = both
SMALL = Layout(3, 20, 4)
UNTOUCHED = 0x5A5A5A5A


@pytest.fixture(autouse=True, params=["narrow", "wide"])
def tile(request, monkeypatch):
    monkeypatch.setattr(finish, "MIN_WIDE_SPANS", 0 if request.param == "wide" else 100)


def check(kernels, layout, experts, page_size, blocks, spans, bad=()):
    """Gather `spans` (first, stop) of one request, and compare with plain loops. `bad` lists (KV slot, layer)."""
    shape = ModelShape(layout.num_layers, layout.num_experts, layout.top_k)
    tags = np.arange(2 * len(experts)).reshape(-1, 2) + 1
    table = np.concatenate([pack(experts.clip(0), shape).T, tags], 1)
    width = layout.words_per_layer
    for slot, layer, k in np.argwhere(experts < 0):  # as the step kernel marks an id out of range
        table[slot, layer * width + k // layout.lanes] = BAD_WORD

    plan, expected = [], [np.full(3, UNTOUCHED)]
    for first, stop in spans:
        rows = np.zeros((stop - first, layout.num_columns), np.int64)
        counts = np.zeros(2 * layout.count_words, np.int32)
        for row, position in zip(rows, range(first, stop), strict=True):
            slot = blocks[position // page_size] * page_size + position % page_size
            inside = 0 <= slot < len(table)
            row[:] = table[slot] if inside else 0
            for layer in range(layout.num_layers):
                if inside and (slot, layer) not in bad:
                    counts[layer * layout.num_experts + experts[slot, layer]] += 1
                else:
                    row[layer * width : (layer + 1) * width] = BAD_WORD
        at = sum(map(len, expected))
        plan += [SPAN_FIELDS * len(spans), first, stop - first, at, stop - first, at + rows.size]
        expected += [rows.T.ravel(), counts.view(np.int64), np.full(3, UNTOUCHED)]

    out = on_device(np.full(sum(map(len, expected)), UNTOUCHED))
    control = new_control(DEVICE)
    gather = kernels.span_gatherer(layout, on_device(table), page_size, control, out)
    gather(on_device([-1, *plan, *blocks]), 1, len(spans), 2**40)
    assert control.tolist() == [RECORD, 2**40]
    np.testing.assert_array_equal(out.cpu().numpy(), np.concatenate(expected))


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_gathered_by_layer_and_counted(kernels, name):
    layout = SHAPES[name]
    check(kernels, layout, random_ids(np.random.default_rng(0), 16, layout), 4, [3, 0, 2], [(1, 11)])


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_spans_may_be_long_empty_or_start_inside_a_block(kernels, page_size):
    rng = np.random.default_rng(1)
    experts, blocks = random_ids(rng, 1200, SMALL), rng.permutation(1200 // page_size)
    check(kernels, SMALL, experts, page_size, blocks, [(0, 1), (1, 1), (5, 1190), (7, 30)])


@pytest.mark.parametrize("name", ["granite", "top-22"])
def test_a_repeated_id_spoils_only_its_layer_in_its_row(kernels, name):
    layout = Layout(3, SHAPES[name].num_experts, SHAPES[name].top_k)
    pairs = [(a, b) for a in range(layout.top_k) for b in range(a)]
    experts = random_ids(np.random.default_rng(2), len(pairs) + 2, layout)
    for slot, (a, b) in enumerate(pairs):
        experts[slot, 1, a] = experts[slot, 1, b]
    bad = {(slot, 1) for slot in range(len(pairs))}
    check(kernels, layout, experts, len(experts), [0], [(0, len(experts))], bad)


@pytest.mark.parametrize("layout", [SMALL, Layout(3, 256, 1), Layout(3, 256, 9), Layout(3, 512, 10)], ids=str)
def test_the_step_kernels_mark_is_never_taken_for_an_expert(kernels, layout):
    experts = random_ids(np.random.default_rng(3), 8, layout)
    experts[5, 2, -1] = -1
    check(kernels, layout, experts, 4, [1, 0], [(0, 8)], {(5, 2)})


def test_an_id_beyond_the_last_expert_is_refused(kernels):
    experts = random_ids(np.random.default_rng(4), 8, SMALL)
    experts[6, 0, 2] = SMALL.num_experts
    check(kernels, SMALL, experts, 4, [0, 1], [(0, 8)], {(6, 0)})


def test_more_experts_than_shared_memory_holds_are_counted_too(kernels):
    layout = Layout(2, 9000, 3)
    check(kernels, layout, random_ids(np.random.default_rng(6), 8, layout), 4, [1, 0], [(0, 8)])


def test_a_collapsed_router_is_counted_exactly(kernels):
    experts = random_ids(np.random.default_rng(7), 1, SMALL).repeat(2400, 0)
    check(kernels, SMALL, experts, 16, range(150), [(0, 2400)])


def test_a_block_outside_the_table_reads_as_empty(kernels):
    check(kernels, SMALL, random_ids(np.random.default_rng(5), 8, SMALL), 4, [-1, 1, 2, 2**40], [(0, 16)])
