"""How expert ids sit in 64-bit words. The finish kernel writes the same layout.

Letters: R rows, L MoE layers, K top-k, E experts, W words per layer.
Slot k of a layer is lane `k % lanes` of that layer's word `k // lanes`, counted from the low bits. Spare lanes are 0.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.lake.shape import ModelShape

Words = NDArray[np.int64]

_BLOCK_BYTES = 512 << 10  # of a transposition, to stay in the L2 cache
_ROWS_FOR_ARROW = 2048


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
    step = max(_BLOCK_BYTES // (8 * len(words)), 64)
    for first in range(0, num_rows, step):
        words[:, first : first + step] = by_row[first : first + step].T
    return words


def as_experts(by_row: Words, shape: ModelShape) -> NDArray[Any]:
    """Row-major words [R, layers * W] as ids [R, layers, K]; a view where no lane is spare."""
    width = words_per_layer(shape)
    lanes = by_row.view(shape.dtype).reshape(len(by_row), by_row.shape[1] // width, width * lanes_per_word(shape))
    return np.ascontiguousarray(lanes[:, :, : shape.top_k])


def unpack(words: Words, shape: ModelShape) -> NDArray[Any]:
    """Words [layers * W, R] to ids [R, layers, K]."""
    return as_experts(words.T.copy(), shape)


def count(words: Words, shape: ModelShape, *more: Words) -> NDArray[np.int64]:
    """Expert counts [L, E] of words [L * W, R] and of `more` such. All their rows must be valid."""
    parts, width = (words, *more), words_per_layer(shape)
    num_rows = sum(part.shape[1] for part in parts)
    counts = np.zeros((shape.num_moe_layers, shape.num_experts), np.int64)
    # Arrow counts twice as fast as NumPy, and all parts with one release of the GIL, but takes longer to begin.
    count_lanes = _count_in_arrow if num_rows >= _ROWS_FOR_ARROW else _count_in_numpy
    for column, words_of_column in enumerate(zip(*parts, strict=True)):
        count_lanes(words_of_column, shape, counts[column // width])
    counts[:, 0] -= num_rows * (width * lanes_per_word(shape) - shape.top_k)  # the spare lanes
    return counts


def _count_in_numpy(words: Sequence[Words], shape: ModelShape, counts: NDArray[np.int64]) -> None:
    for word in words:
        counts += np.bincount(word.view(shape.dtype), minlength=shape.num_experts)


def _count_in_arrow(words: Sequence[Words], shape: ModelShape, counts: NDArray[np.int64]) -> None:
    kind, lanes = pa.from_numpy_dtype(shape.dtype), lanes_per_word(shape)
    chunks = [pa.Array.from_buffers(kind, lanes * len(word), [None, pa.py_buffer(word)]) for word in words]
    found = pc.mode(pa.chunked_array(chunks), shape.num_experts)
    counts[found.field("mode").to_numpy()] += found.field("count").to_numpy()
