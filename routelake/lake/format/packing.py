"""How expert ids sit in 64-bit words. The finish kernel writes the same layout.

Letters: R rows, L MoE layers, K top-k, E experts, W words per layer.
Slot k of a layer is lane `k % lanes` of that layer's word `k // lanes`, counted from the low bits. Spare lanes are 0.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.lake.shape import ModelShape

Words = NDArray[np.int64]

# Rows per block of a transposition: 512 rows of 48 words stay in the L2 cache.
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class PackedRows:
    """Rows that have been checked and packed. `Writer.append` takes them in place of `experts`, and does not copy.

    `counts` may give the expert counts [L, E] of the valid rows in ranges (first, stop) of row numbers. The writer
    counts what it is not given. Its ranges end wherever the phase, the cached flag or the policy version changes.
    """

    words: Words  # [L * W, R], layer-major; each words[c] is contiguous
    valid: NDArray[np.bool_]  # [R]
    counts: Mapping[tuple[int, int], NDArray[np.integer[Any]]] = field(default_factory=dict)


def lane_bits(shape: ModelShape) -> int:
    return 8 * shape.dtype.itemsize


def lanes_per_word(shape: ModelShape) -> int:
    return 64 // lane_bits(shape)


def words_per_layer(shape: ModelShape) -> int:
    return -(-shape.top_k // lanes_per_word(shape))


def word_columns(shape: ModelShape, layers: Iterable[int]) -> list[str]:
    """The token file's columns for these layer numbers."""
    return [f"layer_{layer}_{word}" for layer in layers for word in range(words_per_layer(shape))]


def pack(experts: NDArray[np.integer[Any]], shape: ModelShape) -> Words:
    """[R, L, K] ids to new words [L * W, R]."""
    num_rows, num_layers, top_k = experts.shape
    width = words_per_layer(shape)
    lanes = width * lanes_per_word(shape)
    if lanes == top_k:
        padded = np.ascontiguousarray(experts, shape.dtype)
    else:
        padded = np.zeros((num_rows, num_layers, lanes), shape.dtype)
        padded[:, :, :top_k] = experts
    by_row = padded.reshape(num_rows, num_layers * lanes).view(np.int64)
    words = np.empty((num_layers * width, num_rows), np.int64)
    for first in range(0, num_rows, _BLOCK_ROWS):
        words[:, first : first + _BLOCK_ROWS] = by_row[first : first + _BLOCK_ROWS].T
    return words


def as_experts(by_row: Words, shape: ModelShape) -> NDArray[Any]:
    """Row-major words [R, layers * W] as ids [R, layers, K]; a view where no lane is spare."""
    width = words_per_layer(shape)
    lanes = by_row.view(shape.dtype).reshape(len(by_row), by_row.shape[1] // width, width * lanes_per_word(shape))
    return np.ascontiguousarray(lanes[:, :, : shape.top_k])


def unpack(words: Words, shape: ModelShape) -> NDArray[Any]:
    """Words [layers * W, R] to ids [R, layers, K]."""
    return as_experts(words.T.copy(), shape)


def count(words: Words, shape: ModelShape) -> NDArray[np.int64]:
    """Expert counts [L, E] of words [L * W, R], whose rows must all be valid."""
    width, num_rows = words_per_layer(shape), words.shape[1]
    counts = np.zeros((shape.num_moe_layers, shape.num_experts), np.int64)
    for column, word in enumerate(words):
        counts[column // width] += _count_lanes(word, shape)
    counts[:, 0] -= num_rows * (width * lanes_per_word(shape) - shape.top_k)  # the spare lanes
    return counts


def _count_lanes(word: Words, shape: ModelShape) -> NDArray[np.int64]:
    num_experts = shape.num_experts
    if lane_bits(shape) == 16 or len(word) < 48 * num_experts:
        return np.bincount(word.view(shape.dtype), minlength=num_experts)
    # Counting pairs of ids halves the work, once there are enough rows to pay for the larger table.
    pairs = np.bincount(word.view(np.uint16), minlength=256 * num_experts).reshape(num_experts, 256)[:, :num_experts]
    return np.asarray(pairs.sum(0) + pairs.sum(1))
