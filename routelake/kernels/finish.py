"""The finish kernel: gather requests' rows from the table, check them, lay them out by layer and count experts.

A span is a run of one request's positions whose experts are counted together. `plan` is an int64 vector of
SPAN_FIELDS numbers per span, followed by the requests' block tables. A span's numbers are:

0. where its request's block table starts in `plan`
1. its first position
2. its number of rows
3. where its first row's first column goes in `out`
4. the distance in `out` from one column to the next
5. where its int32 counts [L, E] go in `out`

Letters: those of layout.py.
"""

from __future__ import annotations

from typing import Any

import torch

from routelake.kernels.launch import Kernel, next_power_of_2, tl
from routelake.kernels.layout import BAD_WORD, Layout

SPAN_FIELDS = 6

# (layers, rows, warps) of one pass of a program. Neighbouring layers are read together, unless the spans are so few
# that the device would then stand idle.
_NARROW, _WIDE = (1, 1024, 16), (2, 256, 4)
MIN_WIDE_SPANS = 16

# `tl.histogram` would take most of the kernel's time, so the counts are kept in shared memory, by PTX.
_MAX_SHARED_CELLS = 8192
_DECLARE_CELLS = "{{ .shared .align 4 .b32 cells[{}]; mov.u32 $0, cells; }}"


class SpanGatherer:
    """Copies spans' C columns from `table` [slots, C] to the int64 vector `out`, and writes their counts there.

    Where a layer's ids are out of range or repeated, its words become BAD_WORD and are not counted. So a span is
    sound if its counts add up to rows * L * K. A block outside the table gives bad words and an empty tag.
    """

    def __init__(self, layout: Layout, table: torch.Tensor, page_size: int, control: torch.Tensor, out: torch.Tensor):
        self._layout, self._table, self._page_size, self._control, self._out = layout, table, page_size, control, out
        self._device, self._num_blocks = table.device, len(table) // page_size
        self._narrow, self._wide = self._variant(*_NARROW), self._variant(*_WIDE)

    def __call__(self, plan: torch.Tensor, plan_at: int, num_spans: int, epoch: int) -> None:
        """Gather the spans of `plan[plan_at:]`, which may be pinned host memory, and begin `epoch`."""
        num_parts, constants, num_warps = self._wide if num_spans >= MIN_WIDE_SPANS else self._narrow
        _gather_spans(
            self._device,
            num_spans * num_parts,
            (self._table, self._control, self._out, plan),
            (plan_at, self._num_blocks, epoch),
            constants,
            num_warps,
        )

    def _variant(self, block_layers: int, block_rows: int, num_warps: int) -> tuple[int, tuple[Any, ...], int]:
        layout = self._layout
        num_parts = -(-layout.num_columns // (block_layers * layout.words_per_layer))
        # With fewer cells than threads, several threads would hold the same one.
        num_cells = max(next_power_of_2(layout.num_experts) * block_layers, 32 * num_warps)
        shared = self._device.type == "cuda" and num_cells <= _MAX_SHARED_CELLS
        shape = layout.num_layers, layout.num_experts, layout.top_k, layout.lanes, layout.words_per_layer
        declaration = _DECLARE_CELLS.format(num_cells + 1) if shared else ""
        return (
            num_parts,
            (self._page_size, *shape, num_parts, block_layers, block_rows, num_cells, declaration),
            num_warps,
        )


class ReferenceSpanGatherer(SpanGatherer):
    def __call__(self, plan: torch.Tensor, plan_at: int, num_spans: int, epoch: int) -> None:
        plan = plan[plan_at:].to(self._device)
        _gather_spans_reference(self._layout, self._table, self._page_size, plan, num_spans, self._out)
        self._control[1].fill_(epoch)


def _gather_spans_reference(
    layout: Layout, table: torch.Tensor, page_size: int, plan: torch.Tensor, num_spans: int, out: torch.Tensor
) -> None:
    def arange(size: int) -> torch.Tensor:
        return torch.arange(size, device=table.device)

    blocks_at, first, num_rows, out_at, stride, counts_at = plan[: num_spans * SPAN_FIELDS].view(-1, SPAN_FIELDS).T
    span = torch.repeat_interleave(num_rows)
    row = arange(len(span)) - (num_rows.cumsum(0) - num_rows)[span]
    position = first[span] + row
    block = plan[blocks_at[span] + position // page_size]
    inside = (block >= 0) & (block < len(table) // page_size)
    rows = table[torch.where(inside, block * page_size + position % page_size, 0)] * inside[:, None]

    words = rows[:, : layout.tag_column].view(len(rows), layout.num_layers, layout.words_per_layer)
    lanes = words.view(torch.uint8 if layout.lane_bits == 8 else torch.int16)
    experts = lanes[:, :, : layout.top_k].int()
    good = inside[:, None] & (words != BAD_WORD).all(2) & ((experts >= 0) & (experts < layout.num_experts)).all(2)
    for distance in range(1, layout.top_k):
        good &= (experts[:, :, distance:] != experts[:, :, :-distance]).all(2)
    words.masked_fill_(~good[:, :, None], BAD_WORD)
    out[(out_at[span] + row) + arange(layout.num_columns)[:, None] * stride[span]] = rows.T

    num_cells = layout.num_layers * layout.num_experts
    cells = (span[:, None] * num_cells + arange(layout.num_layers) * layout.num_experts).int()[:, :, None] + experts
    cells.masked_fill_(~good[:, :, None], num_spans * num_cells)
    counts = torch.bincount(cells.view(-1), minlength=num_spans * num_cells + 1)[:-1]
    out.view(torch.int32)[2 * counts_at[:, None] + arange(num_cells)] = counts.view(num_spans, num_cells).int()


@Kernel
def _gather_spans(
    table: tl.tensor,
    control: tl.tensor,
    out: tl.tensor,
    plan: tl.tensor,
    plan_at: tl.int64,
    num_blocks: tl.int64,
    epoch: tl.int64,
    PAGE_SIZE: tl.constexpr,
    NUM_LAYERS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    WORDS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_LAYERS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    NUM_CELLS: tl.constexpr,
    DECLARE_CELLS: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        tl.store(control + 1, epoch)
    plan += plan_at
    # A program takes some layers of one span, so nothing else adds to its counts. The tags pass as further layers.
    first_layer = tl.program_id(0) % NUM_PARTS * BLOCK_LAYERS
    layer = first_layer + tl.arange(0, BLOCK_LAYERS)[None, :]
    span = plan + tl.program_id(0) // NUM_PARTS * 6  # SPAN_FIELDS
    blocks = plan + tl.load(span)
    first = tl.load(span + 1).to(tl.int32)
    num_rows = tl.load(span + 2).to(tl.int32)
    stride = tl.load(span + 4)
    target = out + tl.load(span + 3) + layer * WORDS * stride
    counts = (out + tl.load(span + 5)).to(tl.pointer_type(tl.int32))

    cell = tl.arange(0, NUM_CELLS)
    cell_layer, cell_expert = first_layer + cell // (NUM_CELLS // BLOCK_LAYERS), cell % (NUM_CELLS // BLOCK_LAYERS)
    cell_counts = counts + cell_layer * NUM_EXPERTS + cell_expert
    cell_exists = (cell_layer < NUM_LAYERS) & (cell_expert < NUM_EXPERTS)
    if DECLARE_CELLS != "":
        shared = tl.inline_asm_elementwise(DECLARE_CELLS, "=r", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("st.shared.u32 [$1], 0;", "=r,r", [shared + 4 * cell], tl.int32, False, 1)
    else:
        tl.store(cell_counts, 0, cell_exists)
    tl.debug_barrier()

    done = 0
    while done < num_rows:
        row = done + tl.arange(0, BLOCK_ROWS)[:, None]
        done += BLOCK_ROWS
        in_span = row < num_rows
        position = (first + row).to(tl.uint32)
        block = tl.load(blocks + position // PAGE_SIZE, in_span, other=-1)
        inside = (block >= 0) & (block < num_blocks)
        source = table + (block * PAGE_SIZE + position % PAGE_SIZE) * (NUM_LAYERS * WORDS + 2) + layer * WORDS
        good = inside & (layer < NUM_LAYERS)
        words = ()
        for w in tl.static_range(WORDS):
            word = tl.load(source + w, inside & (layer * WORDS + w < NUM_LAYERS * WORDS + 2), other=0)
            good &= word != -1  # BAD_WORD
            words += (word,)  # type: ignore[assignment]
        # A comparison for each pair of ids compiles to slower code than their least difference.
        experts, highest, least_gap = (), 0, tl.full(good.shape, 1, tl.uint32)
        for k in tl.static_range(TOP_K):
            expert = (words[k // LANES] >> (k % LANES * (64 // LANES))).to(tl.int32) & ((1 << 64 // LANES) - 1)
            highest = tl.maximum(highest, expert)
            for earlier in tl.static_range(k):
                least_gap = tl.minimum(least_gap, (expert - experts[earlier]).to(tl.uint32))
            experts += (expert,)  # type: ignore[assignment]
        good &= (highest < NUM_EXPERTS) & (least_gap > 0)
        for w in tl.static_range(WORDS):
            checked = tl.where(good | (layer >= NUM_LAYERS), words[w], -1)
            tl.store(target + w * stride + row, checked, in_span & (layer * WORDS + w < NUM_LAYERS * WORDS + 2))
        if DECLARE_CELLS != "":
            # What is not to be counted goes to one spare cell, which is cheaper than a branch.
            zeroth = shared + 4 * tl.where(good, layer - first_layer, NUM_CELLS)
            distance = tl.where(good, 4 * BLOCK_LAYERS, 0)
            for k in tl.static_range(TOP_K):
                address = zeroth + distance * experts[k]
                tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [address], tl.int32, False, 1)
        else:
            for k in tl.static_range(TOP_K):
                tl.atomic_add(counts + layer * NUM_EXPERTS + experts[k], 1, good, sem="relaxed")

    if DECLARE_CELLS != "":
        tl.debug_barrier()
        kept_at = shared + 4 * (cell_layer - first_layer + BLOCK_LAYERS * cell_expert)
        totals = tl.inline_asm_elementwise("ld.shared.u32 $0, [$1];", "=r,r", [kept_at], tl.int32, False, 1)
        tl.store(cell_counts, totals, cell_exists)
