"""The arrays of several requests in one piece of memory, so that they are set up, filled and finished at once.

Fresh memory in pages of 4 KB took half as long as decoding. A slab is large enough to be given pages of 2 MB.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format import packing
from routelake.lake.format.token_file import NULL_AS, TokenFile
from routelake.lake.read.piece import Piece
from routelake.lake.read.request_map import RequestMap
from routelake.lake.routing import Routing, filler
from routelake.lake.shape import ModelShape

_SLAB_BYTES = 8 << 20  # a Routing that is kept keeps this much
_HUGE_PAGE = 2 << 20
_BYTES_BESIDE_WORDS = 22  # of a token


@dataclass(slots=True)
class Part:
    """The positions from `start` to `stop` of a request."""

    request: RequestMap
    start: int
    stop: int
    routing: Routing | None = None  # once its slab is finished

    @property
    def place(self) -> tuple[str, int]:
        last = self.request.stretches[self.request.spans[-1].stretch]
        return last.file.file, last.row


@dataclass(slots=True)
class _Run:
    """Rows that follow one another both in a file and in the slab."""

    file: TokenFile
    row: int
    low: int
    high: int
    hides_logprobs: bool | None
    requests: list[tuple[int, str]]  # each one's first row in the file


def slabs_for(parts: Iterable[Part], num_words: int) -> Iterator["Slab"]:
    """Neighbours in a file become neighbours in a slab."""
    held: list[Part] = []
    size = 0
    for part in sorted(parts, key=lambda part: part.place):
        held.append(part)
        size += (part.stop - part.start) * (8 * num_words + _BYTES_BESIDE_WORDS)
        if size >= _SLAB_BYTES:
            yield Slab(held, num_words)
            held, size = [], 0
    if held:
        yield Slab(held, num_words)


class Slab:
    def __init__(self, parts: Sequence[Part], num_words: int) -> None:
        self._parts = parts
        self._bounds = np.cumsum([0, *(part.stop - part.start for part in parts)]).tolist()
        size = self._bounds[-1]
        widths = np.cumsum([8 * num_words, 8, 8, 4, 1, 1]) * size
        words, ids, versions, logprobs, valid, sampled = np.split(_memory(widths[-1]), widths[:-1])
        self._words = words.view(np.int64).reshape(size, num_words)
        self._columns: dict[str, NDArray[Any]] = {
            "token_id": ids.view(np.int64),
            "logprob": logprobs.view(np.float32),
            "policy_version": versions.view(np.int64),
        }
        self._valid, self._sampled = valid.view(bool), sampled.view(bool)

    def pieces(self) -> Iterator[Piece]:
        """Set the masks, and yield what must be fetched."""
        for name, values in self._columns.items():
            values.fill(NULL_AS[name])
        self._valid.fill(False)
        self._sampled.fill(False)
        for run in self._runs():
            rows = slice(run.low, run.high)
            columns = {name: values[rows] for name, values in self._columns.items()}
            if run.hides_logprobs:
                del columns["logprob"]
            words = self._words[rows] if self._words.size else None
            yield Piece(run.requests[0][1], run.file, run.row, run.high - run.low, columns, words, run.requests[1:])

    def _runs(self) -> list[_Run]:
        runs: list[_Run] = []
        for part, first in zip(self._parts, self._bounds, strict=False):
            request, shift = part.request, first - part.start
            for number, start, stop, routed, response in request.spans:
                low, high = max(start, part.start) + shift, min(stop, part.stop) + shift
                if low >= high:
                    continue
                self._valid[low:high], self._sampled[low:high] = routed, response
                stretch = request.stretches[number]
                row, hides = stretch.row - stretch.start + low - shift, stretch.hides_logprobs
                last = runs[-1] if runs else None
                goes_on = last and (last.high, last.row - last.low, last.hides_logprobs) == (low, row - low, hides)
                if last and goes_on and (last.file is stretch.file or last.file == stretch.file):
                    last.high = high
                    if last.requests[-1][1] != request.request_id:
                        last.requests.append((row, request.request_id))
                else:
                    runs.append(_Run(stretch.file, row, low, high, hides, [(row, request.request_id)]))
        return runs

    def finish(self, shape: ModelShape, layers: tuple[int, ...]) -> None:
        """Give each part its routing."""
        experts = packing.as_experts(self._words, shape)
        missing = np.flatnonzero(~self._valid)
        shifts = np.subtract([part.start for part in self._parts], self._bounds[:-1])
        experts[missing] = filler(missing + shifts[np.searchsorted(self._bounds, missing, "right") - 1], layers, shape)
        token_ids, logprobs, versions = self._columns.values()
        for part, rows in zip(self._parts, map(slice, self._bounds, self._bounds[1:]), strict=True):
            request = part.request
            part.routing = Routing(
                request_id=request.request_id,
                token_ids=token_ids[rows],
                experts=experts[rows],
                valid=self._valid[rows],
                sampled=self._sampled[rows],
                logprobs=logprobs[rows],
                policy_version=versions[rows],
                complete=request.complete,
                shape=shape,
                layers=layers,
                start=part.start,
                num_tokens=request.num_tokens,
                step=request.step,
                group=request.group,
                labels=dict(request.labels),
                annotations=dict(request.annotations),
                finish_reason=request.finish_reason,
                attempt=request.attempt,
                parent=request.parent,
                episode=request.episode,
            )


def _memory(size: int) -> NDArray[np.uint8]:
    """NumPy asks for huge pages from 4 MB on, and gets them for the aligned part. What is never touched is free."""
    if size < 2 * _HUGE_PAGE:
        return np.empty(size, np.uint8)
    spare = np.empty(size + _HUGE_PAGE, np.uint8)
    first = -spare.ctypes.data % _HUGE_PAGE
    return spare[first : first + size]
