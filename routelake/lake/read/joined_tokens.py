"""The tokens of a request with several segments: whether the segments agree, and what they say together."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake.format.segment import UNKNOWN, token_crc
from routelake.lake.read.ranged_fetch import Piece, files_of


@dataclass(frozen=True)
class _Turn:
    start: int
    stop: int
    prefix_crc: int | None  # None where the segment came without token ids
    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]


class JoinedTokens:
    """Takes one request's segments in order of precedence. Fill `pieces`, then ask."""

    def __init__(self, segments: pa.Table) -> None:
        self._turns: list[_Turn] = []
        self.pieces: list[Piece] = []
        rows = segments.select(["request_id", "start", "stop", "prefix_crc", "segment_row"]).to_pydict().values()
        for file, request_id, start, stop, prefix_crc, row in zip(files_of(segments), *rows, strict=True):
            turn = _Turn(start, stop, prefix_crc, np.empty(stop - start, np.int64), np.empty(stop - start, np.float32))
            self._turns.append(turn)
            columns: dict[str, NDArray[Any]] = {"token_id": turn.token_ids, "logprob": turn.logprobs}
            self.pieces.append(Piece(request_id, file, row, stop - start, columns))

    def token_ids(self) -> NDArray[np.int64]:
        merged = np.full(self._turns[-1].stop, UNKNOWN, np.int64)
        for turn in reversed(self._turns):
            np.copyto(merged[turn.start : turn.stop], turn.token_ids, where=turn.token_ids != UNKNOWN)
        return merged

    def logprobs(self) -> NDArray[np.float32]:
        merged = np.full(self._turns[-1].stop, np.nan, np.float32)
        for turn in reversed(self._turns):
            np.copyto(merged[turn.start : turn.stop], turn.logprobs, where=~np.isnan(turn.logprobs))
        return merged

    def conflict(self) -> str | None:
        """Where the segments disagree, if they do."""
        merged = self.token_ids()
        turns = sorted((turn for turn in self._turns if turn.prefix_crc is not None), key=lambda turn: turn.start)
        differences = [
            (turn.start + int(index), int(turn.token_ids[index]))
            for turn in turns
            for index in np.flatnonzero(turn.token_ids != merged[turn.start : turn.stop])[:1]
        ]
        if differences:
            position, other = min(differences)
            return f"at position {position}, which is token {merged[position]} in one and {other} in another"
        position = held = crc = 0  # `crc` covers the tokens before `position`; they are known on up to `held`
        for turn in turns:
            if turn.start <= held and token_crc(merged[position : turn.start], crc) != turn.prefix_crc:
                return f"somewhere in positions 0 to {turn.start - 1}, before the segment that starts at {turn.start}"
            position, held, crc = turn.start, max(held, turn.stop), turn.prefix_crc or 0
        return None
