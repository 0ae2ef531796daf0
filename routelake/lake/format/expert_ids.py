"""Checks on the expert ids that a caller hands in: their shape, their range, and that none repeats in a row."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.validation import array

_BLOCK_COMPARISONS = 3 << 20  # at a time. More leave the cache, and fewer pass the GIL around more often.


def checked_experts(value: Any, shape: ModelShape, start: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Narrow ids [R, L, K] for the rows from position `start` on, and which rows are present [R]."""
    ids = _moe_layers(array("experts", value, "iu"), shape, start)
    valid = np.ones(len(ids), bool)
    if ids.size and (ids.max() >= shape.num_experts or (ids.dtype.kind == "i" and ids.min() < 0)):
        valid = ~(ids == -1).all(axis=(1, 2))
        outside = ((ids < 0) | (ids >= shape.num_experts)) & valid[:, None, None]
        if outside.any():
            row, layer, slot = np.unravel_index(outside.argmax(), outside.shape)
            hint = "; only a token whose ids are all -1 counts as missing" if ids[row, layer, slot] == -1 else ""
            raise InputError(
                f"position {start + row}, layer {shape.moe_layers[layer]}: "
                f"expert id {ids[row, layer, slot]} is outside 0 to {shape.num_experts - 1}{hint}"
            )
    narrow = ids.astype(shape.dtype, order="C", copy=not valid.all())
    if not valid.all():
        narrow[~valid] = np.arange(shape.top_k)
    repeat = _first_repeat(narrow.reshape(-1), shape)
    if repeat is not None:
        token, index = divmod(repeat // shape.top_k, shape.num_moe_layers)
        hint = "" if narrow[token, index].any() else "; all zeros is what an engine leaves where it captured nothing"
        raise InputError(
            f"position {start + token}, layer {shape.moe_layers[index]}: "
            f"an expert is repeated in {narrow[token, index].tolist()}{hint}"
        )
    return narrow, valid


def _moe_layers(ids: NDArray[Any], shape: ModelShape, start: int) -> NDArray[Any]:
    """Take rows with the MoE layers alone, or with all layers, where the dense ones must be blank."""
    if ids.shape == (0,):
        return ids.reshape(0, shape.num_moe_layers, shape.top_k)
    if ids.shape[1:] == (shape.num_moe_layers, shape.top_k):
        return ids
    if ids.shape[1:] != (shape.num_layers, shape.top_k):
        raise InputError(
            f"experts must have shape [rows, {shape.num_moe_layers}, {shape.top_k}] for {shape}, not {list(ids.shape)}"
        )
    dense = np.setdiff1d(np.arange(shape.num_layers), shape.moe_layers)
    routed = np.argwhere((ids[:, dense] != ids[:, dense, :1]).any(axis=2))
    if len(routed):
        row, layer = routed[0]
        raise InputError(
            f"position {start + row}, layer {dense[layer]}: a dense layer holds routing; the run has {shape}"
        )
    return ids[:, list(shape.moe_layers)]


def _first_repeat(flat: NDArray[Any], shape: ModelShape) -> int | None:
    """The index of an id that comes again within its group of K, in the first such group.

    Comparing the flat array with shifted copies of itself is many times faster than sorting each group. Every other
    group has a spare bit set, so that neighbouring groups never match.
    """
    top_k = shape.top_k
    marks = _marks(top_k, 8 if shape.num_experts <= 128 else 16)
    block_ids = len(marks) - top_k
    for first in range(0, len(flat), block_ids):
        block = flat[first : first + block_ids]
        marked = np.empty(len(block) + top_k, marks.dtype)
        marked[len(block) :] = marks[len(block) : len(marked)]
        np.bitwise_or(marks[: len(block)], block, out=marked[: len(block)])
        shifted = np.ndarray((top_k, len(block)), marked.dtype, marked, 0, marked.strides * 2)
        equal = shifted[1:] == shifted[0]
        if equal.any():
            return first + int(equal.any(0).argmax())
    return None


@functools.lru_cache(4)
def _marks(top_k: int, bits: int) -> NDArray[Any]:
    groups = np.arange(max(_BLOCK_COMPARISONS // top_k**2, 1) + 1)
    return np.repeat(groups % 2 << bits - 1, top_k).astype(f"uint{bits}")
