"""Which expert goes in which slot, so that the ranks of expert parallelism get even load.

Shapes: P periods (such as steps), L MoE layers, E experts, S slots. Rank r holds the r-th of equal runs of slots.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_MIN_GAIN = 1e-7  # of a swap, as a share of the cost


def fit(load: Ints, num_ranks: int, num_slots: int) -> Ints:
    """The expert in each slot [L, S], for `load` [P, L, E]. Each period counts by its tokens."""
    return np.stack([_fit_layer(load[:, layer].astype(float), num_ranks, num_slots) for layer in range(load.shape[1])])


def balancedness(load: Ints, experts: Ints, ranks: NDArray[Any]) -> Floats:
    """Mean over max of the ranks' load [P, L]. `experts` [L, S] and `ranks` [S] are by slot. Replicas share load."""
    membership = ranks[:, None] == np.arange(ranks.max() + 1)
    layers = []
    for layer, held in enumerate(experts):
        by_rank = (load[:, layer, held] / np.bincount(held)[held]) @ membership
        layers.append(by_rank.mean(axis=1) / by_rank.max(axis=1))
    return np.stack(layers, axis=1)


def _fit_layer(load: Floats, num_ranks: int, num_slots: int) -> Ints:
    replicas = _replicas(load.sum(axis=0), num_ranks, num_slots)
    experts = np.repeat(np.arange(len(replicas)), replicas)
    by_slot = load[:, experts] / replicas[experts]
    ranks = _pack(by_slot.sum(axis=0), num_ranks)
    weighted = by_slot / np.sqrt(by_slot.sum(axis=1, keepdims=True))
    _swap(weighted.T @ weighted, ranks, num_ranks)
    return experts[np.lexsort((experts, ranks))]


def _replicas(load: Floats, num_ranks: int, num_slots: int) -> Ints:
    """Each spare slot goes to the expert whose replicas have the most load, up to one for each rank."""
    replicas = np.ones(len(load), np.int64)
    for _ in range(num_slots - len(load)):
        replicas[np.where(replicas < num_ranks, load / replicas, -1).argmax()] += 1
    return replicas


def _pack(load: Floats, num_ranks: int) -> Ints:
    """Each slot's rank: the heaviest first, each to the lightest rank that has room."""
    ranks, totals = np.empty(len(load), np.int64), np.zeros(num_ranks)
    room = np.full(num_ranks, len(load) // num_ranks)
    for slot in np.argsort(-load, kind="stable"):
        ranks[slot] = rank = np.where(room > 0, totals, np.inf).argmin()
        totals[rank] += load[slot]
        room[rank] -= 1
    return ranks


def _swap(moments: Floats, ranks: Ints, num_ranks: int) -> None:
    """Swap slots between ranks while that lowers the sum, over ranks and periods, of the squared load.

    `moments` [S, S] has the products of two slots' loads. So experts that are busy in the same periods are kept apart.
    """
    own = np.diag(moments)
    distance = own[:, None] + own - 2 * moments
    with_rank = moments @ (ranks[:, None] == np.arange(num_ranks))
    slots = np.arange(len(ranks))
    least = _MIN_GAIN * with_rank[slots, ranks].sum()
    for _ in slots:
        moved = with_rank[:, ranks] - with_rank[slots, ranks][:, None]
        change = moved + moved.T + distance  # half of it; never below 0 within a rank
        a, b = np.unravel_index(change.argmin(), change.shape)
        if change[a, b] >= -least:
            return
        with_rank[:, ranks[a]] += moments[b] - moments[a]
        with_rank[:, ranks[b]] += moments[a] - moments[b]
        ranks[a], ranks[b] = ranks[b], ranks[a]
