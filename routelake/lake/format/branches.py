"""Where a turn goes whose history differs from what its request holds: into a branch, under a key of its own."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format.segment import UNKNOWN

_SUFFIX = re.compile(r"~[0-9a-f]{12}\Z")


class History(NamedTuple):
    """What a request holds so far."""

    token_ids: NDArray[Any]
    num_rows: int  # the positions from 0 that a branch can take from it


def family_of(key: str) -> str:
    """The caller's own id, for a branch's key too."""
    return _SUFFIX.sub("", key)


def branch_key(key: str, distinction: bytes) -> str:
    return f"{family_of(key)}~{hashlib.blake2b(distinction, digest_size=6).hexdigest()}"


def num_shared(history: History, token_ids: NDArray[Any]) -> int:
    """How far both agree, from position 0. A token that the history lacks agrees with any."""
    held = history.token_ids[: len(token_ids)]
    differing = np.flatnonzero((held != token_ids[: len(held)]) & (held != UNKNOWN))
    return int(differing[0]) if len(differing) else len(held)


def branch_point(histories: Mapping[str, History], prompt: NDArray[Any]) -> tuple[str, int]:
    """The parent that gives a new branch the most rows, and the position from which the branch has its own.

    The prompt's last row is always its own, since that row sampled its first token.
    """
    starts = {key: min(num_shared(history, prompt[:-1]), history.num_rows) for key, history in histories.items()}
    return max(starts.items(), key=lambda each: each[1])
