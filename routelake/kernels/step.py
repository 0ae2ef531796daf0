"""The per-step kernel: narrow every layer's expert ids and scatter them to the table, in one launch.

Letters: T tokens in the step, and those of layout.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from routelake.kernels.launch import Kernel, next_power_of_2, tl
from routelake.kernels.layout import BAD_WORD, IGNORE, RECORD, Layout

# The layers' addresses travel as kernel arguments, so a CUDA graph keeps its own and no pointer table is uploaded.
# Triton specialises the members of a tuple on their width and alignment; setting these bits makes them all alike.
_OPAQUE = 1 << 62 | 1

# (tokens, words, warps) of a program: for steps of up to _SMALL_STEP tokens, and for larger ones.
# On an H200 they take 2.3 µs at 256 tokens and 9.4 µs at 8,192; tiles of four warps took 2.7 and 13.
_SMALL_STEP = 512
_SMALL_TILE = (2, 16, 2)
_LARGE_TILE = (8, 8, 1)


@dataclass(frozen=True)
class StepTokens:
    """The tokens of one forward pass, as integer tensors on the table's device."""

    kv_slots: torch.Tensor  # [T]; a slot outside the table, such as -1, marks padding
    token_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T]
    count: torch.Tensor | None = None  # one element; tokens from there on are padding too


def scatter_step(
    layout: Layout,
    table: torch.Tensor,
    control: torch.Tensor,
    tokens: StepTokens,
    ids: Sequence[torch.Tensor],
    first_layer: int = 0,
) -> None:
    """Write `ids`, one [T, K] tensor for each layer from `first_layer` on, to `table` [slots, C].

    A word with an id outside [0, E) becomes BAD_WORD. The launch that holds the last layer also writes the tags.
    """
    first = ids[0]
    dtype, strides = first.dtype, first.stride()
    if dtype not in (torch.int16, torch.int32, torch.int64) or any(
        layer.dtype != dtype or layer.stride() != strides for layer in ids
    ):
        ids = torch.stack([layer.long() for layer in ids]).unbind()
        dtype, strides = torch.int64, ids[0].stride()
    addresses = [layer.data_ptr() for layer in ids]
    dense = strides == (layout.top_k, 1)
    aligned = dense and not any(address % 16 for address in addresses)

    num_words = len(ids) * layout.words_per_layer
    columns = (tokens.kv_slots, tokens.token_ids, tokens.positions)
    tensors = (table, control, *columns, control if tokens.count is None else tokens.count)
    constants = (
        8 * dtype.itemsize,
        dense,
        aligned,
        tokens.count is not None,
        len(ids),
        layout.num_experts,
        layout.top_k,
        layout.lanes,
        layout.words_per_layer,
        layout.tag_column,
    )

    def launch(num_tokens: int, block_tokens: int, block_words: int, num_warps: int) -> None:
        if num_words < block_words:
            block_tokens *= block_words // next_power_of_2(num_words)
            block_words = next_power_of_2(num_words)
        scalars = (
            tuple(address | _OPAQUE for address in addresses),
            *strides,
            *(column.stride(0) for column in columns),
            num_tokens,
            len(table),
            first_layer * layout.words_per_layer,
        )
        num_programs = max(-(-num_tokens // block_tokens) * -(-num_words // block_words), 1)
        _scatter_step(table.device, num_programs, tensors, scalars, (*constants, block_tokens, block_words), num_warps)

    num_binaries, small = _scatter_step.num_binaries, len(tokens.kv_slots) <= _SMALL_STEP
    launch(len(tokens.kv_slots), *(_SMALL_TILE if small else _LARGE_TILE))
    if _scatter_step.num_binaries > num_binaries:  # a warm-up compiles both tiles, whatever its size
        launch(0, *(_LARGE_TILE if small else _SMALL_TILE))


def scatter_step_reference(
    layout: Layout,
    table: torch.Tensor,
    control: torch.Tensor,
    tokens: StepTokens,
    ids: Sequence[torch.Tensor],
    first_layer: int = 0,
) -> None:
    mode, epoch = control.tolist()
    real = (tokens.kv_slots >= 0) & (tokens.kv_slots < len(table))
    if tokens.count is not None:
        real[int(tokens.count) :] = False
    if mode == IGNORE:
        return
    slots = tokens.kv_slots[real].long()
    first_column, width = first_layer * layout.words_per_layer, len(ids) * layout.words_per_layer
    if mode == RECORD:
        experts = torch.stack([layer.long() for layer in ids], 1)[real]
        spare = layout.words_per_layer * layout.lanes - layout.top_k
        lanes = torch.nn.functional.pad(experts, (0, spare)).view(len(slots), width, layout.lanes)
        words = (lanes << torch.arange(0, 64, layout.lane_bits, device=table.device)).sum(2)
        words[((lanes < 0) | (lanes >= layout.num_experts)).any(2)] = BAD_WORD
        table[slots, first_column : first_column + width] = words
    if first_column + width == layout.tag_column:
        tags = (tokens.positions[real].long() + 1) << 32 | tokens.token_ids[real].long() & 0xFFFFFFFF
        table[slots, layout.tag_column] = tags if mode == RECORD else 0
        table[slots, layout.tag_column + 1] = epoch


@Kernel
def _scatter_step(
    table: tl.tensor,
    control: tl.tensor,
    kv_slots: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    addresses: tl.tuple,
    row_stride: tl.int64,
    lane_stride: tl.int64,
    slot_stride: tl.int64,
    token_stride: tl.int64,
    position_stride: tl.int64,
    num_tokens: tl.int64,
    num_slots: tl.int64,
    first_column: tl.int64,
    ID_BITS: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    HAS_COUNT: tl.constexpr,
    NUM_LAYERS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    WORDS: tl.constexpr,
    TAG_COLUMN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    num_groups = (NUM_LAYERS * WORDS + BLOCK_WORDS - 1) // BLOCK_WORDS
    group = tl.program_id(0) % num_groups
    token = (tl.program_id(0) // num_groups).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    in_step = token < num_tokens
    mode = tl.broadcast_to(tl.load(control), [BLOCK_TOKENS])  # the interpreter cannot broadcast a scalar condition
    slot = tl.load(kv_slots + token * slot_stride, in_step, other=-1).to(tl.int64)
    real = (slot >= 0) & (slot < num_slots)
    if HAS_COUNT:
        real &= token < tl.load(count)
    row = table + slot * (TAG_COLUMN + 2)

    tagged = token < tl.where((group == 0) & (first_column + NUM_LAYERS * WORDS == TAG_COLUMN), num_tokens, 0)
    token_id = tl.load(token_ids + token * token_stride, tagged, other=0).to(tl.int64)
    position = tl.load(positions + token * position_stride, tagged, other=0).to(tl.int64)
    epoch = tl.load(control + 1)

    word = group * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
    address = tl.zeros([BLOCK_WORDS], tl.int64)
    for layer in tl.static_range(NUM_LAYERS):
        address = tl.where(word // WORDS == layer, addresses[layer], address)
    address ^= 1 << 62 | 1  # _OPAQUE
    if ID_BITS == 64:
        source = address.to(tl.pointer_type(tl.int64))
    elif ID_BITS == 32:
        source = address.to(tl.pointer_type(tl.int32))
    else:
        source = address.to(tl.pointer_type(tl.int16))
    if ALIGNED:
        source = tl.multiple_of(source, 16)

    lane = tl.arange(0, LANES)[None, None, :]
    k = (word % WORDS * LANES)[None, :, None] + lane
    offset = token[:, None, None] * TOP_K + k if DENSE else token[:, None, None] * row_stride + k * lane_stride
    wanted = (in_step & (mode == 0))[:, None] & (word < NUM_LAYERS * WORDS)[None, :]  # RECORD
    expert = tl.load(source[None, :, None] + offset, wanted[:, :, None] & (k < TOP_K), other=0).to(tl.int64)
    packed = tl.sum(expert << (lane * (64 // LANES)), 2)
    num_bad = tl.sum(((expert < 0) | (expert >= NUM_EXPERTS)).to(tl.int32), 2)
    packed = tl.where(num_bad == 0, packed, -1)  # BAD_WORD
    tl.store(row[:, None] + first_column + word[None, :], packed, wanted & real[:, None])

    real &= tagged & (mode != 2)  # IGNORE
    tl.store(row + TAG_COLUMN, tl.where(mode == 0, (position + 1) << 32 | token_id & ((1 << 32) - 1), 0), real)
    tl.store(row + TAG_COLUMN + 1, epoch, real)
