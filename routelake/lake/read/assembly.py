"""From requests' maps to their routing. `get` and `fetch` both end here."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import ConflictError
from routelake.lake.format import packing
from routelake.lake.format.segment import UNKNOWN
from routelake.lake.read.joined_tokens import JoinedTokens
from routelake.lake.read.ranged_fetch import Fetcher, Piece
from routelake.lake.read.request_map import RequestMap
from routelake.lake.routing import Routing, filler
from routelake.lake.shape import ModelShape

Wanted = Sequence[tuple[RequestMap, slice]]  # a request, and the positions to read of it


def read(fetcher: Fetcher, shape: ModelShape, wanted: Wanted, layers: tuple[int, ...]) -> list[Routing]:
    routings = []
    for result in read_each(fetcher, shape, wanted, layers):
        if isinstance(result, ConflictError):
            raise result
        routings.append(result)
    return routings


def read_each(
    fetcher: Fetcher, shape: ModelShape, wanted: Wanted, layers: tuple[int, ...]
) -> list[Routing | ConflictError]:
    """A conflict costs only its own request."""
    word_columns = packing.word_columns(shape, layers)
    parts = [_Part(request, positions, len(word_columns)) for request, positions in wanted]
    # Segments are compared whole, whatever part is read: a difference anywhere makes all later routing another story's.
    several = {id(request): request for request, _ in wanted if request.joined}
    joined = {key: JoinedTokens(request) for key, request in several.items()}
    pieces = [piece for part in parts for piece in part.pieces()]
    fetcher.fill(pieces + [piece for each in joined.values() for piece in each.pieces], word_columns)
    conflicts = {key: each.conflict() for key, each in joined.items()}
    return [
        ConflictError(
            f"request {part.request.request_id!r} has segments that disagree {conflict.text}; "
            "read them one by one with run.segments, or delete the request"
        )
        if (conflict := conflicts.get(id(part.request)))
        else part.finish(shape, layers, joined.get(id(part.request)))
        for part in parts
    ]


class _Part:
    """The arrays of one read, while they are being filled."""

    def __init__(self, request: RequestMap, positions: slice, num_words: int) -> None:
        self.request = request
        self.start, stop, _ = positions.indices(request.num_tokens)
        self.stop = max(stop, self.start)
        size = self.stop - self.start
        self.columns: dict[str, NDArray[Any]] = {
            "token_id": np.full(size, UNKNOWN, np.int64),
            "logprob": np.full(size, np.nan, np.float32),
            "policy_version": np.full(size, UNKNOWN, np.int64),
        }
        self.words = np.empty((size, num_words), np.int64)
        self.valid = np.zeros(size, bool)
        self.sampled = np.zeros(size, bool)

    def pieces(self) -> Iterator[Piece]:
        """Set the masks, and yield what must be fetched."""
        runs: list[list[int]] = []  # stretch, first and stop within the part
        for number, start, stop, routed, response in self.request.spans:
            low, high = max(start, self.start) - self.start, min(stop, self.stop) - self.start
            if low >= high:
                continue
            self.valid[low:high] = routed
            self.sampled[low:high] = response
            if runs and runs[-1][0] == number and runs[-1][2] == low:
                runs[-1][2] = high
            else:
                runs.append([number, low, high])
        for number, low, high in runs:
            stretch = self.request.stretches[number]
            columns = {name: values[low:high] for name, values in self.columns.items()}
            if stretch.hides_logprobs:
                del columns["logprob"]
            row = stretch.row - stretch.start + self.start + low
            words = self.words[low:high] if self.words.size else None
            yield Piece(self.request.request_id, stretch.file, row, high - low, columns, words)

    def finish(self, shape: ModelShape, layers: tuple[int, ...], joined: JoinedTokens | None) -> Routing:
        request = self.request
        if joined:
            self.columns["token_id"] = joined.token_ids()[self.start : self.stop]
            self.columns["logprob"] = joined.logprobs()[self.start : self.stop]
        experts = packing.as_experts(self.words, shape)
        missing = np.flatnonzero(~self.valid)
        experts[missing] = filler(missing + self.start, layers, shape)
        return Routing(
            request_id=request.request_id,
            token_ids=self.columns["token_id"],
            experts=experts,
            valid=self.valid,
            sampled=self.sampled,
            logprobs=self.columns["logprob"],
            policy_version=self.columns["policy_version"],
            complete=request.complete,
            shape=shape,
            layers=layers,
            start=self.start,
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
