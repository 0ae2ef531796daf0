"""Copy whole KV blocks of a table.

The block numbers, and one of the two tables, may lie in pinned host memory, which the device reads in place.
A block outside its table is skipped; copied from, it empties the target.
"""

from __future__ import annotations

import torch

from routelake.kernels.launch import Kernel, tl

_COPY_WORDS = 1024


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
