"""Empty and copy whole KV blocks of a table.

Block numbers, and one of a copy's two tables, may lie in pinned host memory, which the device reads in place.
A block outside its table is skipped; copied from, it empties the target.
"""

from __future__ import annotations

import torch

from routelake.kernels.launch import Kernel, next_power_of_2, tl

_COPY_WORDS = 1024


def clear_blocks(device: torch.device, table: torch.Tensor, page_size: int, blocks: torch.Tensor) -> None:
    """Empty the tags of `blocks` [n] in `table` [slots, C]."""
    num_slots, num_columns = table.shape
    constants = (page_size, num_columns, min(next_power_of_2(page_size), 256))
    _clear_blocks(device, blocks.shape[0], (table, blocks), (num_slots // page_size,), constants, 1)


def clear_blocks_reference(device: torch.device, table: torch.Tensor, page_size: int, blocks: torch.Tensor) -> None:
    pages = _pages(table, page_size)
    pages[blocks[(blocks >= 0) & (blocks < len(pages))], :, -2] = 0


def copy_blocks(
    device: torch.device, source: torch.Tensor, target: torch.Tensor, page_size: int, pairs: torch.Tensor
) -> None:
    """Copy block pairs[i] of `source` to block pairs[n + i] of `target`. No block may be both read and written."""
    num_pairs, block_words = len(pairs) // 2, page_size * source.shape[1]
    _copy_blocks(
        device,
        num_pairs * -(-block_words // _COPY_WORDS),
        (source, target, pairs),
        (num_pairs, len(source) // page_size, len(target) // page_size),
        (block_words, _COPY_WORDS),
    )


def copy_blocks_reference(
    device: torch.device, source: torch.Tensor, target: torch.Tensor, page_size: int, pairs: torch.Tensor
) -> None:
    sources, targets = _pages(source, page_size), _pages(target, page_size)
    for read, written in pairs.view(2, len(pairs) // 2).T.tolist():
        if 0 <= written < len(targets):
            targets[written] = sources[read] if 0 <= read < len(sources) else 0


def _pages(table: torch.Tensor, page_size: int) -> torch.Tensor:
    return table.view(len(table) // page_size, page_size, table.shape[1])


@Kernel
def _clear_blocks(
    table: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.int64,
    PAGE_SIZE: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    block = tl.load(blocks + tl.program_id(0))
    if (block >= 0) & (block < num_blocks):
        for first in range(0, PAGE_SIZE, BLOCK_SLOTS):
            offset = first + tl.arange(0, BLOCK_SLOTS)
            tl.store(table + (block * PAGE_SIZE + offset + 1) * NUM_COLUMNS - 2, 0, offset < PAGE_SIZE)


@Kernel
def _copy_blocks(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    num_pairs: tl.int64,
    num_sources: tl.int64,
    num_targets: tl.int64,
    BLOCK_WORDS: tl.constexpr,
    COPY_WORDS: tl.constexpr,
) -> None:
    num_parts = (BLOCK_WORDS + COPY_WORDS - 1) // COPY_WORDS
    pair = pairs + tl.program_id(0) // num_parts
    read, written = tl.load(pair), tl.load(pair + num_pairs)
    word = tl.program_id(0) % num_parts * COPY_WORDS + tl.arange(0, COPY_WORDS)
    inside = word < BLOCK_WORDS
    words = tl.zeros([COPY_WORDS], tl.int64)
    if (read >= 0) & (read < num_sources):
        words = tl.load(source + read * BLOCK_WORDS + word, inside)
    if (written >= 0) & (written < num_targets):
        tl.store(target + written * BLOCK_WORDS + word, words, inside)
