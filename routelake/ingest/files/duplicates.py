"""Telling a record that is stored already from a new one, and from another that reuses its id."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from routelake.errors import ConflictError
from routelake.ingest.prepared_append import Turn
from routelake.lake.catalog.snapshot import Snapshot
from routelake.lake.format import packing
from routelake.lake.format.segment import UNKNOWN, token_crc
from routelake.lake.routing import Routing


class Verdict(Enum):
    NEW = auto()
    REPEAT = auto()
    CLASH = auto()  # the id is taken, and storing this would hide one of the two or join them wrongly


class _Digest(NamedTuple):
    start: int
    routed: bool  # an aborted turn is not
    tokens: int  # a CRC of the token ids
    whole: int  # a CRC of the token ids and the rows
    tail: int  # a CRC of the token ids and the last row, which no start offset cuts off

    @classmethod
    def of(cls, turn: Turn) -> "_Digest":
        words, tokens = turn.segment.rows.words, 0 if turn.token_ids is None else token_crc(turn.token_ids)
        whole, tail = (zlib.crc32(np.ascontiguousarray(part).data, tokens) for part in (words, words[:, -1:]))
        return cls(turn.segment.info.start, bool(turn.segment.rows.valid.any()), tokens, whole, tail)


class Repeats:
    """Knows the run as it was in `snapshot`, and the turns that it has called new since."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._stored: dict[str, list[int]] = defaultdict(list)  # each segment's stop
        self._ends: dict[str, int] = {}  # the stop of each request's last final segment
        segments = snapshot.merged.segments.select(["request_id", "stop", "final"]).to_pydict().values()
        for request_id, stop, final in zip(*segments, strict=True):
            self._stored[request_id].append(stop)
            if final:
                self._ends[request_id] = max(stop, self._ends.get(request_id, 0))
        self._added: dict[str, dict[int, _Digest]] = {}  # by stop

    def request_ids(self) -> list[str]:
        return list(self._stored)

    def is_stored(self, turn: Turn) -> bool:
        """Whether judging it takes a read."""
        return turn.segment.info.stop in self._stored.get(turn.request_id, ())

    def has_other_turns(self, turn: Turn) -> bool:
        stops = *self._stored.get(turn.request_id, ()), *self._added.get(turn.request_id, ())
        return any(stop != turn.segment.info.stop for stop in stops)

    def read(self, turns: Sequence[Turn]) -> list[Routing | None]:
        """For each turn, what the run holds in its place, in one read for all. None where it holds nothing."""
        wanted = [turn.segment.info for turn in turns if self.is_stored(turn)]
        try:
            parts = [slice(info.start, info.stop) for info in wanted]
            found = iter(self._snapshot.get_many([info.request_id for info in wanted], None, parts) if wanted else ())
        except ConflictError:
            if len(turns) > 1:
                return [self.read([turn])[0] for turn in turns]
            segments = self._snapshot.segments(wanted[0].request_id)
            found = (segment for segment in segments if segment.start + len(segment.valid) == wanted[0].stop)
        return [next(found, None) if self.is_stored(turn) else None for turn in turns]

    def judge(self, turn: Turn, stored: Routing | None, joins: bool) -> Verdict:
        """`joins` says that the id was meant to join turns, or that the lake can check the join by the token ids."""
        verdict, info = self._judge_rows(turn, stored, joins), turn.segment.info
        completes = info.final and info.stop > self._ends.get(info.request_id, 0)
        return Verdict.NEW if verdict is Verdict.REPEAT and completes else verdict

    def add(self, turn: Turn) -> None:
        info, ours = turn.segment.info, _Digest.of(turn)
        added = self._added.setdefault(info.request_id, {})
        if ours.routed or info.stop not in added:
            added[info.stop] = ours
        if info.final:
            self._ends[info.request_id] = max(info.stop, self._ends.get(info.request_id, 0))

    def _judge_rows(self, turn: Turn, stored: Routing | None, joins: bool) -> Verdict:
        request_id, stop = turn.request_id, turn.segment.info.stop
        added, stops = self._added.get(request_id, {}), self._stored.get(request_id, [])
        if stop in added:
            ours, theirs = _Digest.of(turn), added[stop]
            if ours.routed != theirs.routed:  # a partial rollout that was aborted as it resumed ends where it was
                if ours.tokens != theirs.tokens:
                    return Verdict.CLASH
                return Verdict.NEW if ours.routed else Verdict.REPEAT
            if ours.start == theirs.start:
                return Verdict.REPEAT if ours.whole == theirs.whole else Verdict.CLASH
            # The same turn may come once whole and once from a start offset.
            if ours.tail != theirs.tail:
                return Verdict.CLASH
            return Verdict.NEW if ours.start < theirs.start else Verdict.REPEAT
        if stored is not None:
            return self._compare(turn, stored, max((other for other in stops if other < stop), default=0))
        return Verdict.NEW if joins or not self.has_other_turns(turn) else Verdict.CLASH

    def _compare(self, turn: Turn, stored: Routing, earlier_stop: int) -> Verdict:
        segment = turn.segment
        first = max(stored.start - segment.info.start, 0)
        skipped = max(segment.info.start - stored.start, 0)
        ours, theirs = segment.token_ids[first:], stored.token_ids[skipped:]
        if ((ours != theirs) & (ours != UNKNOWN) & (theirs != UNKNOWN)).any():
            return Verdict.CLASH
        valid = segment.rows.valid[first:]
        held = stored.valid[skipped : skipped + len(valid)]
        experts = packing.unpack(segment.rows.words[:, first:], stored.shape)
        differs = (experts != stored.experts[skipped : skipped + len(valid)]).any(axis=(1, 2)) & valid & held
        # Where an earlier turn has the rows, a resent history may differ from them.
        if differs[max(earlier_stop - segment.info.start - first, 0) :].any():
            return Verdict.CLASH
        adds = (valid & ~held).any() or ((ours != UNKNOWN) & (theirs == UNKNOWN)).any()
        return Verdict.NEW if adds else Verdict.REPEAT
