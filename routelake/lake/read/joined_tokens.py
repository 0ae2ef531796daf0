"""The tokens of a request with several segments: whether the segments agree, and what they say together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format.segment import UNKNOWN, token_crc
from routelake.lake.read.ranged_fetch import Piece
from routelake.lake.read.request_map import RequestMap


class Conflict(NamedTuple):
    """The segments disagree somewhere in these positions."""

    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class _SegmentTokens:
    start: int
    stop: int
    prefix_crc: int | None  # None where the segment came without token ids
    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]


class JoinedTokens:
    """Fill `pieces`, then ask."""

    def __init__(self, request: RequestMap) -> None:
        self._size = max(stretch.stop for stretch in request.stretches)
        self._note = "" if request.parent is None else f" (it is a branch of {request.parent!r})"
        self._segments: list[_SegmentTokens] = []
        self.pieces: list[Piece] = []
        for stretch in request.stretches:
            size = stretch.stop - stretch.start
            segment = _SegmentTokens(
                stretch.start, stretch.stop, stretch.prefix_crc, np.empty(size, np.int64), np.empty(size, np.float32)
            )
            self._segments.append(segment)
            columns: dict[str, NDArray[Any]] = {"token_id": segment.token_ids, "logprob": segment.logprobs}
            if stretch.hides_logprobs:
                columns.pop("logprob").fill(np.nan)
            self.pieces.append(Piece(request.request_id, stretch.file, stretch.row, size, columns))

    def token_ids(self) -> NDArray[np.int64]:
        merged = np.full(self._size, UNKNOWN, np.int64)
        for segment in reversed(self._segments):
            np.copyto(merged[segment.start : segment.stop], segment.token_ids, where=segment.token_ids != UNKNOWN)
        return merged

    def logprobs(self) -> NDArray[np.float32]:
        merged = np.full(self._size, np.nan, np.float32)
        for segment in reversed(self._segments):
            np.copyto(merged[segment.start : segment.stop], segment.logprobs, where=~np.isnan(segment.logprobs))
        return merged

    def conflict(self) -> Conflict | None:
        """Where the segments disagree, if they do."""
        merged = self.token_ids()
        with_ids = sorted(
            (segment for segment in self._segments if segment.prefix_crc is not None), key=lambda segment: segment.start
        )
        differences = [
            (segment.start + int(index), int(segment.token_ids[index]))
            for segment in with_ids
            for index in np.flatnonzero(segment.token_ids != merged[segment.start : segment.stop])[:1]
        ]
        if differences:
            position, other = min(differences)
            text = f"at position {position}, which is token {merged[position]} in one and {other} in another"
            return Conflict(position, position + 1, text + self._note)
        position = held = crc = 0  # `crc` covers the tokens before `position`; they are known on up to `held`
        for segment in with_ids:
            if segment.start <= held and token_crc(merged[position : segment.start], crc) != segment.prefix_crc:
                start = segment.start
                text = f"somewhere in positions 0 to {start - 1}, before the segment that starts at {start}"
                return Conflict(0, start, text + self._note)
            position, held, crc = segment.start, max(held, segment.stop), segment.prefix_crc or 0
        return None
