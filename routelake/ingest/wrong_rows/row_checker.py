"""All checks of a choice's rows, with what they must remember of a run's earlier replies."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.ingest.engines.choice import Choice
from routelake.ingest.engines.payload import LIMIT_TOKENS
from routelake.ingest.tally import Tally
from routelake.ingest.wrong_rows.causes import Cause
from routelake.ingest.wrong_rows.host_cache import HostCacheWatch
from routelake.ingest.wrong_rows.overshoot import place_rows
from routelake.ingest.wrong_rows.patterns import blank_rows, stuck_rows
from routelake.lake.internal import manifest_of
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.threads import PerProcess, new_lock

_REMEMBERED_REQUESTS = 1 << 15
_REMEMBERED_TURNS = 4


@dataclass(frozen=True)
class CheckedRows:
    start: int
    experts: NDArray[Any]  # [R, layers, K], all -1 where a row is missing
    missing: dict[Cause, int] = field(default_factory=dict)
    follows_a_turn: bool = False


@dataclass(frozen=True)
class _History:
    ends: tuple[int, ...] = ()  # of the last turns' rows
    prefilled: int | None = None  # the length of the prompt that a prefill server has just answered for


class RowChecker:
    """One for each run in a process, whichever writers the replies go through."""

    def __init__(self, uid: str, shape: ModelShape) -> None:
        self.host_cache = HostCacheWatch(zlib.crc32(uid.encode()) << 32)
        self.tally = Tally()
        self._shape = shape
        self._histories: LRUCache[str, _History] = LRUCache(_REMEMBERED_REQUESTS)
        self._lock = PerProcess(new_lock)

    def check(self, request_id: str, choice: Choice, token_ids: NDArray[np.int32] | None) -> CheckedRows:
        if choice.experts is None:
            return self._aborted(choice)
        with self._lock():
            history = self._histories.get(request_id, _History())
        start, is_placed = place_rows(choice, len(choice.experts), history.ends)
        end, prompt = choice.num_tokens - 1, choice.prompt_tokens
        experts = choice.experts[: end - start]
        if not choice.only_prefill and (choice.only_decode or history.prefilled == prompt):
            first = min(prompt, end)  # it never ran the prompt, and has zeros or another request's rows there
            start, experts = first, experts[first - start :]
        ends = (*(other for other in history.ends if other != end), end)[-_REMEMBERED_TURNS:]
        with self._lock():
            self._histories[request_id] = _History(ends, prompt if choice.only_prefill else None)
        follows = history.prefilled != prompt and len(ends) > 1

        shape = self._shape
        if experts.shape[1:] not in ((shape.num_layers, shape.top_k), (shape.num_moe_layers, shape.top_k)):
            return CheckedRows(start, experts)  # `append` says what is wrong with it
        own_ids = None if token_ids is None else token_ids[start:end]
        wrong, missing = np.zeros(len(experts), bool), {}

        def mark(cause: Cause, rows: NDArray[np.bool_]) -> None:
            if count := int(np.count_nonzero(rows)) and int(np.count_nonzero(rows & ~wrong)):
                missing[cause] = count
                wrong[rows] = True

        if not is_placed:
            mark(Cause.OVERSHOOT, ~wrong)
        if recomputed := choice.recomputed_rows():
            mark(Cause.RETRACTED, np.arange(start, end) < recomputed)
        if choice.cache_hit:
            mark(Cause.HOST_CACHE, self.host_cache.unproven_rows(choice.cache_hit, experts, token_ids, start, wrong))
        experts = _without_hash_layers(experts, own_ids, wrong, shape)
        mark(Cause.BLANK, blank_rows(experts, shape))
        mark(Cause.STUCK, stuck_rows(experts, own_ids, wrong, shape))
        if missing:
            experts = experts.astype(np.int64 if experts.itemsize > 4 else np.promote_types(experts.dtype, np.int8))
            experts[wrong] = -1
        return CheckedRows(start, experts, missing, follows)

    def _aborted(self, choice: Choice) -> CheckedRows:
        if choice.lacks_length:
            raise InputError("it was aborted, and the reply does not count its prompt: give prompt_token_ids")
        if choice.num_tokens > LIMIT_TOKENS:  # no payload bounds the rows that are made here
            raise InputError(f"it was aborted at {choice.num_tokens:,} tokens, past the limit of {LIMIT_TOKENS:,}")
        rows = choice.num_tokens - 1, self._shape.num_moe_layers, self._shape.top_k
        return CheckedRows(0, np.broadcast_to(np.int8(-1), rows), {Cause.ABORTED: rows[0]})


def _without_hash_layers(
    experts: NDArray[Any], token_ids: NDArray[Any] | None, wrong: NDArray[np.bool_], shape: ModelShape
) -> NDArray[Any]:
    """A shape leaves out first layers that look their experts up by token id, but an engine may send their ids.

    Where one token has two sets in them, they are learned layers: they stay, and `append` refuses the wrong shape.
    """
    leading = experts[:, : shape.moe_layers[0]]
    if experts.shape[1] != shape.num_layers or not leading.size or not leading.any():
        return experts
    if token_ids is not None:
        order = np.flatnonzero(~wrong)[np.argsort(token_ids[~wrong])]
        tokens, sets = token_ids[order], np.sort(leading[order])
        blank = (sets[:, :, 0] == sets[:, :, -1]).all(axis=1)
        if ((tokens[1:] == tokens[:-1]) & (sets[1:] != sets[:-1]).any(axis=(1, 2)) & ~blank[1:] & ~blank[:-1]).any():
            return experts
    return experts[:, list(shape.moe_layers)]


_checkers: dict[str, RowChecker] = {}


def checker_of(run: Run) -> RowChecker:
    uid = manifest_of(run).uid
    return _checkers.get(uid) or _checkers.setdefault(uid, RowChecker(uid, run.shape))
