"""64 bits for each block of a segment's rows, by which a writer knows rows again without keeping them.

They are sums of products with random odd keys. A word's high half gets a second key, since a product modulo 2^64 keeps
little of its factor's high bits. Two blocks that differ get the same sum with a chance of about 2^-63, times 2 for
each low bit in which all their halves agree. That is 2^-32 at worst.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format.segment import Segment

BLOCK_ROWS = 8

_WORDS_AT_ONCE = 1 << 16  # so that the second pass finds them in the cache

Prints = NDArray[np.int64]


def of_rows(segment: Segment) -> Prints:
    """Over the routing, the token ids and the policy versions of its whole blocks."""
    size = _whole_blocks(segment)
    words, valid = segment.rows.words, segment.rows.valid[:size]
    prints = np.zeros(size, np.int64)
    if valid.any():
        low, high = _keys(len(words), seed=0)
        step = max(_WORDS_AT_ONCE // len(words), 1024)
        for first in range(0, size, step):
            stop = min(first + step, size)
            some = words[:, first:stop]
            prints[first:stop] = np.einsum("c,cr->r", low, some) + np.einsum("c,cr->r", high, some >> 32)
        prints *= valid  # the words of missing rows are undefined
    token_key, version_key = _keys(1, seed=1)
    prints += segment.token_ids[:size] * token_key + segment.versions[:size] * version_key
    return _by_block(prints)


def of_logprobs(segment: Segment) -> tuple[Prints, NDArray[np.bool_]] | None:
    """Also which blocks have no logprob at all. None if that is so of them all."""
    logprobs = segment.logprobs[: _whole_blocks(segment)]
    if (unknown := np.isnan(logprobs)).all():
        return None
    bits = np.where(unknown, -1, logprobs.view(np.int32)).astype(np.int64)
    return _by_block(bits), unknown.reshape(-1, BLOCK_ROWS).view(np.int64)[:, 0] == 0x0101010101010101


def _whole_blocks(segment: Segment) -> int:
    return segment.info.num_rows // BLOCK_ROWS * BLOCK_ROWS


def _by_block(values: Prints) -> Prints:
    return np.asarray(values.reshape(-1, BLOCK_ROWS) @ _keys(BLOCK_ROWS, seed=2)[0])


@lru_cache(16)
def _keys(count: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).integers(-(2**63), 2**63, (2, count), np.int64) | 1
