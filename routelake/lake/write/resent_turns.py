"""A writer's memory of each request's turns, so that a turn which resends its history is stored from where it is new.

Only what the merge would hide is cut, and only while the earlier turns are in every view that shows the new one.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from routelake.errors import FormatError
from routelake.lake.catalog.checkpoint_reader import read_checkpoint
from routelake.lake.format import keys
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.keys import RunKeys
from routelake.lake.format.segment import Segment, runs_of, token_crc
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map

MIN_ROWS = 64  # fewer are not worth the check that the earlier turns are still there

_HISTORY_BYTES = 1024  # of a history's Python objects, roughly
_MAX_RANGES = 256  # beyond this, a history's ranges are forgotten, which only makes for fewer cuts
_KEPT_DELETES = 64

Ranges = tuple[tuple[int, int], ...]


@dataclass(eq=False, slots=True)
class History:
    """What the turns of a request that one writer has seen hold together, without a gap."""

    request_id: str
    attempt: int | None
    step: int | None  # the highest
    names_parent: bool
    start: int
    rows_stop: int
    stop: int
    crc: int | None  # of the tokens before `stop`
    claims: tuple[Ranges, Ranges, Ranges]  # where they have routing, say "sampled", and have logprobs
    begun_at: datetime  # the first turn's `captured_at`
    deletes_before: int  # how many deletes were known before that turn was committed
    batches: tuple[object, object]  # of the first turn and of the last
    landed: bool = False


class ResentTurns:
    """For one writer. The caller holds a lock."""

    def __init__(self, max_bytes: int) -> None:
        self._max_histories = max(max_bytes // _HISTORY_BYTES, 1024)
        self._landed: OrderedDict[str, History] = OrderedDict()
        self._pending: dict[str, History] = {}  # of batches that are on their way

    def cut(
        self, segment: Segment, batch: object, known_deletes: int
    ) -> tuple[Segment, History | None, History | None]:
        """What is to be stored, the history that it goes on from, and the history with it."""
        info = segment.info
        if info.stop < MIN_ROWS:
            return segment, None, None
        earlier = self._pending.get(info.request_id) or self._landed.get(info.request_id)
        earlier = earlier if earlier and _goes_on_from(earlier, segment) else None
        claims = _claims(segment)
        history = self._pending[info.request_id] = History(
            request_id=info.request_id,
            attempt=info.attempt,
            step=info.step,
            names_parent=info.parent is not None,
            start=info.start,
            rows_stop=info.start + info.num_rows,
            stop=info.stop,
            crc=_crc_before(info.stop, segment),
            claims=claims,
            begun_at=info.captured_at,
            deletes_before=known_deletes,
            batches=(batch, batch),
        )
        if earlier is None:
            return segment, None, history
        history.names_parent |= earlier.names_parent
        history.start, history.batches = earlier.start, (earlier.batches[0], batch)
        history.begun_at, history.deletes_before = min(earlier.begun_at, info.captured_at), earlier.deletes_before
        routed, sampled, with_logprobs = map(_union, earlier.claims, claims)
        history.claims = routed, sampled, with_logprobs
        new = min(earlier.rows_stop, *map(_first_beyond, earlier.claims, claims))
        return segment.split_at(new)[1] if new - info.start >= MIN_ROWS else segment, earlier, history

    def land(self, histories: list[History]) -> None:
        for history in histories:
            history.landed = True
            self._landed[history.request_id] = history
            self._landed.move_to_end(history.request_id)
            if self._pending.get(history.request_id) is history:
                del self._pending[history.request_id]
        while len(self._landed) > self._max_histories:
            self._landed.popitem(last=False)

    def forget(self, request_id: str) -> None:
        self._landed.pop(request_id, None)

    def forget_pending(self) -> None:
        self._pending.clear()


class Removals:
    """What deletes and retention may have taken of a writer's commits. It reads neither entries nor a clock."""

    def __init__(self, store: Store, run_keys: RunKeys) -> None:
        self._store, self._keys = store, run_keys
        self._delete_keys: set[str] = set()
        self._deletes: deque[Deletion | None] = deque(maxlen=_KEPT_DELETES)  # the last ones; None if unreadable
        self._checkpoint = 0
        self._newest_expired: datetime | None = None

    @property
    def known_deletes(self) -> int:
        return len(self._delete_keys)

    def gone(self, histories: list[History]) -> list[History]:
        """Those of which a turn may have been removed before this call."""
        try:
            parallel_map(lambda look: look(), [self._look_for_deletes, self._look_for_checkpoint])
        except (FormatError, MissingObjectError):
            return histories
        return [history for history in histories if self._may_be_deleted(history) or self._may_have_expired(history)]

    def _may_be_deleted(self, history: History) -> bool:
        """A delete stores its record after it has chosen its targets, and before it hides them."""
        count = self.known_deletes - history.deletes_before
        since = list(self._deletes)[-count:] if count else []
        return count > len(since) or any(not each or each.matches(history.request_id, None) for each in since)

    def _may_have_expired(self, history: History) -> bool:
        return self._newest_expired is not None and history.begun_at <= self._newest_expired

    def _look_for_deletes(self) -> None:
        listed = filter(self._keys.owns, self._store.list_keys(self._keys.bookkeeping(keys.DELETES)))
        new = [key for key in listed if key not in self._delete_keys]
        self._deletes += parallel_map(self._read_delete, new[-_KEPT_DELETES:])
        self._delete_keys.update(new)

    def _read_delete(self, key: str) -> Deletion | None:
        try:
            return Deletion.decode(self._store.get(key), key)
        except (FormatError, MissingObjectError):
            return None

    def _look_for_checkpoint(self) -> None:
        names = self._store.list_names(self._keys.area("commits"), f"{self._keys.uid}-checkpoint-")
        for number in sorted(filter(None, map(keys.parse_checkpoint, names)), reverse=True):
            if number <= self._checkpoint:
                break
            if checkpoint := read_checkpoint(self._store, self._keys, number):
                self._checkpoint, self._newest_expired = number, checkpoint.head.newest_expired


def _goes_on_from(earlier: History, segment: Segment) -> bool:
    info = segment.info
    return (
        earlier.start <= info.start <= earlier.rows_stop
        and earlier.stop < info.stop  # so the earlier turns win
        and earlier.attempt == info.attempt
        and (earlier.step is None or (info.step is not None and earlier.step <= info.step))  # no rewind takes only them
        and (earlier.names_parent or info.parent is None)  # or its start would say what it inherits
        and earlier.crc == _crc_before(earlier.stop, segment)  # a conflict is stored whole
    )


def _crc_before(position: int, segment: Segment) -> int | None:
    info = segment.info
    return None if info.prefix_crc is None else token_crc(segment.token_ids[: position - info.start], info.prefix_crc)


def _claims(segment: Segment) -> tuple[Ranges, Ranges, Ranges]:
    info = segment.info
    edges = [info.start, *(edge for hole in info.missing for edge in hole), info.start + info.num_rows]
    routed = tuple((start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)
    first_sampled = info.stop if info.prompt_tokens is None else max(info.prompt_tokens, info.start)
    sampled = ((first_sampled, info.stop),) if first_sampled < info.stop else ()
    return routed, sampled, runs_of(~np.isnan(segment.logprobs), info.start)


def _union(first: Ranges, second: Ranges) -> Ranges:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(first + second):
        if joined and start <= joined[-1][1]:
            start, earlier_stop = joined.pop()
            stop = max(stop, earlier_stop)
        joined.append((start, stop))
    return tuple(joined[-_MAX_RANGES:])


def _first_beyond(held: Ranges, claimed: Ranges) -> int:
    """The first claimed position that is not held. Neither's ranges touch each other."""
    index = 0
    for start, stop in claimed:
        while index < len(held) and held[index][1] <= start:
            index += 1
        if index == len(held) or held[index][0] > start:
            return start
        if held[index][1] < stop:
            return held[index][1]
    return 2**31
