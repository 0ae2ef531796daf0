"""Rows that give themselves away: blank ones, and one row repeated. `experts` is [R, layers, K]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.lake.shape import ModelShape

_EVIDENCE_BITS = 40  # a run is called stuck if an honest one is as unlikely as this many heads in a row
# Neighbouring tokens are routed far more alike than random sets are, so only this share of a row's entropy counts.
_INDEPENDENT_SHARE = 1 / 12
_BLOCK_ROWS = 4096  # compared at a time, so that a long reply is not copied whole


def blank_rows(experts: NDArray[Any], shape: ModelShape) -> NDArray[np.bool_]:
    """Rows that are all -1, or all zeros. Zeros throughout are a capture that never ran, which `append` refuses."""
    last = experts[:, _last_moe_layer(experts, shape)]
    blank = last[:, 0] < 0
    if shape.top_k > 1 and not (zeros := (last[:, 0] == 0) & (last[:, 1] == 0)).all():  # with top-1, 0 is a whole set
        blank |= zeros
    for rows in _in_blocks(np.flatnonzero(blank)):
        found = experts[rows]
        blank[rows] = ~found.any(axis=(1, 2)) | (found == -1).all(axis=(1, 2))
    return blank


def stuck_rows(
    experts: NDArray[Any], token_ids: NDArray[Any] | None, ignored: NDArray[np.bool_], shape: ModelShape
) -> NDArray[np.bool_]:
    """Runs of one row over more changes of token than chance explains. Without ids [R], all tokens count as changes."""
    stuck = np.zeros(len(experts), bool)
    layer = _last_moe_layer(experts, shape)
    repeats = ~ignored[1:]  # entry i is about rows i and i + 1
    for ids in (experts[:, layer, 0], experts[:, layer, -1], experts[:, layer // 2, 0]):
        repeats &= ids[1:] == ids[:-1]
    if not (repeats[1:] & repeats[:-1]).any():  # as in nearly every reply: no three rows in a row can be the same
        return stuck
    for rows in _in_blocks(np.flatnonzero(repeats)):
        repeats[rows] = (experts[rows] == experts[rows + 1]).all(axis=(1, 2))
    if not repeats.any():
        return stuck
    changes = np.ones_like(repeats) if token_ids is None else token_ids[1:] != token_ids[:-1]
    first, last = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2).T
    so_far = np.concatenate([[0], np.cumsum(changes)])
    by_run = so_far[last] - so_far[first]

    bits = _INDEPENDENT_SHARE * shape.num_moe_layers * math.log2(math.comb(shape.num_experts, shape.top_k))
    is_long = (by_run > 1) & (by_run * bits >= _EVIDENCE_BITS)
    if short_repeats := by_run[~is_long].sum():  # they show how readily this model repeats itself
        bits = min(bits, math.log2((so_far[-1] - by_run[is_long].sum()) / short_repeats))
    for run in np.flatnonzero(is_long & (by_run * bits >= _EVIDENCE_BITS)):
        stuck[first[run] : last[run] + 1] = True
    return stuck


def _last_moe_layer(experts: NDArray[Any], shape: ModelShape) -> int:
    return shape.moe_layers[-1] if experts.shape[1] == shape.num_layers else shape.num_moe_layers - 1


def _in_blocks(rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return [rows[first : first + _BLOCK_ROWS] for first in range(0, len(rows), _BLOCK_ROWS)]
