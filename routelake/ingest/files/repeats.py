"""Telling a record that is stored already from a new one, and from another that reuses its id."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from routelake.errors import ConflictError
from routelake.ingest.prepared_append import PreparedAppend
from routelake.lake.format import packing
from routelake.lake.format.segment import UNKNOWN, token_crc
from routelake.lake.internal import Snapshot, whole_segments
from routelake.lake.routing import Routing


class Verdict(Enum):
    NEW = auto()
    REPEAT = auto()
    CLASH = auto()  # the id is taken, and storing this would hide one of the two or join them wrongly


class _Digest(NamedTuple):
    stop: int
    start: int
    routed: int  # rows; an aborted turn has none
    tokens: int  # a CRC of the token ids
    whole: int  # a CRC of the token ids and the rows
    tail: int  # a CRC of the token ids and the last row, which no start offset cuts off

    @classmethod
    def of(cls, append: PreparedAppend) -> "_Digest":
        words, tokens = append.segment.rows.words, 0 if append.token_ids is None else token_crc(append.token_ids)
        whole, tail = (zlib.crc32(np.ascontiguousarray(part).data, tokens) for part in (words, words[:, -1:]))
        info = append.segment.info
        return cls(info.stop, info.start, int(np.count_nonzero(append.segment.rows.valid)), tokens, whole, tail)


_PACKED_DIGEST = struct.Struct("6I")


class Repeats:
    """Knows the run as it was in `snapshot`, and the turns that it has called new since."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._stored: dict[str, list[int]] = defaultdict(list)  # each segment's stop
        self._ends: dict[str, int] = {}  # the stop of each request's last final segment
        segments = whole_segments(snapshot.merged.segments).select(["request_id", "stop", "final"]).to_pydict().values()
        for request_id, stop, final in zip(*segments, strict=True):
            self._stored[request_id].append(stop)
            if final:
                self._ends[request_id] = max(stop, self._ends.get(request_id, 0))
        self._added: dict[str, bytes] = {}  # packed digests: this is all that grows with the input

    def request_ids(self) -> list[str]:
        return list(self._stored)

    def is_stored(self, append: PreparedAppend) -> bool:
        """Whether judging it takes a read."""
        return append.segment.info.stop in self._stored.get(append.request_id, ())

    def has_other_turns(self, append: PreparedAppend) -> bool:
        stops = *self._stored.get(append.request_id, ()), *self._digests(append.request_id)
        return any(stop != append.segment.info.stop for stop in stops)

    def read(self, appends: Sequence[PreparedAppend]) -> list[Routing | None]:
        """For each turn, what the run holds in its place, in one read for all. None where it holds nothing."""
        wanted = [append.segment.info for append in appends if self.is_stored(append)]
        try:
            parts = [slice(info.start, info.stop) for info in wanted]
            found = iter(self._snapshot.get_many([info.request_id for info in wanted], None, parts) if wanted else ())
        except ConflictError:
            if len(appends) > 1:
                return [self.read([append])[0] for append in appends]
            segments = self._snapshot.segments(wanted[0].request_id)
            found = (segment for segment in segments if segment.start + len(segment.valid) == wanted[0].stop)
        return [next(found, None) if self.is_stored(append) else None for append in appends]

    def judge(self, append: PreparedAppend, stored: Routing | None, joins: bool) -> Verdict:
        """`joins` says that the id was meant to join turns, or that the lake can check the join by the token ids."""
        verdict, info = self._judge_rows(append, stored, joins), append.segment.info
        completes = info.final and info.stop > self._ends.get(info.request_id, 0)
        return Verdict.NEW if verdict is Verdict.REPEAT and completes else verdict

    def add(self, append: PreparedAppend) -> None:
        info, ours = append.segment.info, _Digest.of(append)
        if ours.routed or info.stop not in self._digests(info.request_id):
            self._added[info.request_id] = self._added.get(info.request_id, b"") + _PACKED_DIGEST.pack(*ours)
        if info.final:
            self._ends[info.request_id] = max(info.stop, self._ends.get(info.request_id, 0))

    def _digests(self, request_id: str) -> dict[int, _Digest]:
        """By stop, the last that was added."""
        return {each[0]: _Digest(*each) for each in _PACKED_DIGEST.iter_unpack(self._added.get(request_id, b""))}

    def _judge_rows(self, append: PreparedAppend, stored: Routing | None, joins: bool) -> Verdict:
        request_id, stop = append.request_id, append.segment.info.stop
        added, stops = self._digests(request_id), self._stored.get(request_id, [])
        if stop in added:
            ours, theirs = _Digest.of(append), added[stop]
            # A partial rollout that was aborted as it resumed ends where it was.
            if bool(ours.routed) != bool(theirs.routed):
                if ours.tokens != theirs.tokens:
                    return Verdict.CLASH
                return Verdict.NEW if ours.routed else Verdict.REPEAT
            if (ours.start, ours.routed) == (theirs.start, theirs.routed):
                return Verdict.REPEAT if ours.whole == theirs.whole else Verdict.CLASH
            # The same turn may come once whole, and once from a start offset or with rows that cannot be believed.
            if ours.tail != theirs.tail:
                return Verdict.CLASH
            return Verdict.NEW if ours.routed > theirs.routed or ours.start < theirs.start else Verdict.REPEAT
        if stored is not None:
            return self._compare(append, stored, max((other for other in stops if other < stop), default=0))
        return Verdict.NEW if joins or not self.has_other_turns(append) else Verdict.CLASH

    def _compare(self, append: PreparedAppend, stored: Routing, earlier_stop: int) -> Verdict:
        segment = append.segment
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
