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

import torch

from routelake.kernels.launch import Kernel, next_power_of_2, tl
from routelake.kernels.layout import BAD_WORD, Layout

SPAN_FIELDS = 6

# (rows, warps) of one pass of a program. On an H200, 256k tokens take 270 µs and one request 12 µs; (256, 4) took 332
# and 15.
_TILE = (1024, 8)


class SpanGatherer:
    """Copies spans' C columns from `table` [slots, C] to the int64 vector `out`, and writes their counts there.

    Where a layer's ids are out of range or repeated, its words become BAD_WORD and are not counted. So a span is
    sound if its counts add up to rows * L * K. A block outside the table gives bad words and an empty tag.
    """

    def __init__(self, layout: Layout, table: torch.Tensor, page_size: int, control: torch.Tensor, out: torch.Tensor):
        self._layout, self._table, self._page_size, self._control, self._out = layout, table, page_size, control, out
        self._device, self._num_blocks = table.device, len(table) // page_size
        self._constants = (
            page_size,
            layout.num_layers,
            layout.num_experts,
            layout.top_k,
            layout.lanes,
            min(next_power_of_2(layout.top_k), layout.lanes),
            layout.words_per_layer,
            max(next_power_of_2(layout.num_experts), 32),
            _TILE[0],
        )

    def __call__(self, plan: torch.Tensor, plan_at: int, num_spans: int, epoch: int) -> None:
        """Gather the spans of `plan[plan_at:]`, which may be pinned host memory, and begin `epoch`."""
        _gather_spans(
            self._device,
            num_spans * (self._layout.num_layers + 1),
            (self._table, self._control, self._out, plan),
            (plan_at, self._num_blocks, epoch),
            self._constants,
            _TILE[1],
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
    USED_LANES: tl.constexpr,
    WORDS: tl.constexpr,
    NUM_BINS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        tl.store(control + 1, epoch)
    plan += plan_at
    # A program takes one layer of one span, so its counts need no zeroed memory. One more takes the tags.
    layer = tl.program_id(0) % (NUM_LAYERS + 1)
    span = plan + tl.program_id(0) // (NUM_LAYERS + 1) * 6  # SPAN_FIELDS
    blocks = plan + tl.load(span)
    first = tl.load(span + 1).to(tl.int32)
    num_rows = tl.load(span + 2).to(tl.int32)
    stride = tl.load(span + 4)
    target = out + tl.load(span + 3) + layer * WORDS * stride
    counts_at = tl.load(span + 5)
    counts = tl.zeros([NUM_BINS], tl.int32)
    num_good = tl.zeros([BLOCK_ROWS], tl.int32)

    done = 0
    while done < num_rows:
        row = done + tl.arange(0, BLOCK_ROWS)
        done += BLOCK_ROWS
        in_span = row < num_rows
        block = tl.load(blocks + (first + row) // PAGE_SIZE, in_span, other=-1)
        good = (block >= 0) & (block < num_blocks)
        source = table + (block * PAGE_SIZE + (first + row) % PAGE_SIZE) * (NUM_LAYERS * WORDS + 2) + layer * WORDS
        if layer == NUM_LAYERS:
            tl.store(target + row, tl.load(source, good, other=0), in_span)
            tl.store(target + stride + row, tl.load(source + 1, good, other=0), in_span)
        else:
            words = ()
            for w in tl.static_range(WORDS):
                words += (tl.load(source + w, good, other=-1),)  # type: ignore[assignment]
            for w in tl.static_range(WORDS):
                good &= words[w] != -1  # BAD_WORD
            experts = ()
            for k in tl.static_range(TOP_K):
                expert = (words[k // LANES] >> (k % LANES * (64 // LANES))).to(tl.int32) & ((1 << 64 // LANES) - 1)
                good &= expert < NUM_EXPERTS
                for earlier in tl.static_range(k):
                    good &= expert != experts[earlier]
                experts += (expert,)  # type: ignore[assignment]
            for w in tl.static_range(WORDS):
                tl.store(target + w * stride + row, tl.where(good, words[w], -1), in_span)
                lanes = tl.where(good, words[w], 0)[None, :] >> (tl.arange(0, USED_LANES) * (64 // LANES))[:, None]
                lanes = tl.reshape(lanes.to(tl.int32), [USED_LANES * BLOCK_ROWS])
                counts += tl.histogram(lanes & ((1 << 64 // LANES) - 1), NUM_BINS)
            num_good += good.to(tl.int32)

    if layer < NUM_LAYERS:
        bins = tl.arange(0, NUM_BINS)
        # Bad rows and spare lanes were counted as expert 0, which is cheaper than masking them.
        counts -= tl.where(bins == 0, tl.sum(counts) - tl.sum(num_good) * TOP_K, 0)
        cells = (out + counts_at).to(tl.pointer_type(tl.int32)) + layer * NUM_EXPERTS + bins
        tl.store(cells, counts, bins < NUM_EXPERTS)
