"""Which cached rows of an SGLang with a host cache can be believed.

KV that comes back from host memory lands in KV slots that still hold another request's routing. Later hits on that
prefix count as plain device hits, and may even be answered first. So once the engine is known to have a host cache,
a cached row is believed only if an earlier reply computed that very row for the same tokens.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.ingest.engines.choice import CacheHit

_SLOTS = 1 << 22  # 32 MiB. A fingerprint takes the place of an older one, which can only cost a row its proof.
_DAMAGED = np.uint64(1 << 63)  # set in the fingerprint of a row that came from the host


class HostCacheWatch:
    """Of one run. Threads may share it: a race only loses a fingerprint."""

    def __init__(self, salt: int) -> None:
        self.in_use = False
        self._salt = np.uint64(salt)

    def unproven_rows(
        self,
        hit: CacheHit,
        experts: NDArray[np.int32],
        token_ids: NDArray[np.int32] | None,
        start: int,
        wrong: NDArray[np.bool_],
    ) -> NDArray[np.bool_]:
        """The rows [R] from position `start` on that cannot be believed. The others, less `wrong`, become proof."""
        self.in_use |= hit.has_host_cache
        positions = np.arange(start, start + len(experts))
        cached = positions < hit.stop
        if token_ids is None:
            return cached & self.in_use
        prints = self._fingerprints(experts, token_ids, start)
        table, slots = _table(), (prints % np.uint64(_SLOTS)).astype(np.intp)
        seen = table[slots]
        proven = seen == prints
        # Also past the hit: SGLang recomputes the end of a prompt, and then swaps it for the cache's own copy.
        unproven: NDArray[np.bool_] = (cached & ~proven & self.in_use) | (seen == prints | _DAMAGED)
        proof = (proven | ~cached) & ~unproven & ~wrong
        damaged = unproven & cached & (positions >= hit.host_start)
        table[slots[proof]], table[slots[damaged]] = prints[proof], prints[damaged] | _DAMAGED
        return unproven

    def _fingerprints(self, experts: NDArray[np.int32], token_ids: NDArray[np.int32], start: int) -> NDArray[np.uint64]:
        """63 bits for each row, of the row and of all tokens up to its own."""
        placed = token_ids.astype(np.uint64) << np.uint64(32) | np.arange(len(token_ids), dtype=np.uint64)
        prefixes = np.cumsum(_mixed(placed ^ self._salt))[start : start + len(experts)]
        rows = np.einsum("rlk,lk->r", experts, _weights(experts.shape[1:]))
        return _mixed(prefixes + rows.astype(np.uint64)) >> np.uint64(1)


def _mixed(values: NDArray[Any]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)
        values ^= values >> np.uint64(32)
    return values


@cache
def _table() -> NDArray[np.uint64]:
    return np.zeros(_SLOTS, np.uint64)


@cache
def _weights(row_shape: tuple[int, ...]) -> NDArray[np.int32]:
    return np.asarray(np.random.default_rng(0).integers(-(2**31), 2**31, row_shape) | 1, np.int32)
