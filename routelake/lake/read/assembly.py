"""Assembling requests from the spans that the merge chose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.errors import ConflictError
from routelake.lake.catalog.merge import Merged
from routelake.lake.format import packing
from routelake.lake.format.segment import UNKNOWN
from routelake.lake.read.joined_tokens import JoinedTokens
from routelake.lake.read.ranged_fetch import Fetcher, Piece, files_of
from routelake.lake.routing import Routing, filler
from routelake.lake.shape import ModelShape


def joined_tokens_of(merged: Merged, request: int) -> JoinedTokens:
    first, stop = merged.first_segment[request : request + 2]
    return JoinedTokens(merged.segments.slice(first, stop - first))


def read(
    fetcher: Fetcher,
    shape: ModelShape,
    merged: Merged,
    summary: pa.Table,
    wanted: Sequence[tuple[int, slice]],
    layers: tuple[int, ...],
) -> list[Routing]:
    """Read each (request number, positions) of `wanted`."""
    word_columns = packing.word_columns(shape, layers)
    requests = summary.drop_columns("captured_at").to_pylist()
    plan = _Plan(merged)
    parts = [_Part(requests[number], positions, len(word_columns)) for number, positions in wanted]
    # Segments are compared whole, whatever part is read: a difference anywhere makes all later routing another story's.
    joined = {number: joined_tokens_of(merged, number) for number, _ in wanted if requests[number]["segments"] > 1}
    pieces = [piece for (number, _), part in zip(wanted, parts, strict=True) for piece in plan.pieces(number, part)]
    fetcher.fill(pieces + [piece for each in joined.values() for piece in each.pieces], word_columns)
    for number, each in joined.items():
        if conflict := each.conflict():
            raise ConflictError(
                f"request {requests[number]['request_id']!r} has segments that disagree {conflict}; "
                "read them one by one with run.segments, or delete the request"
            )
    for (number, _), part in zip(wanted, parts, strict=True):
        if number in joined:
            part.columns["token_id"] = joined[number].token_ids()[part.start : part.stop]
            part.columns["logprob"] = joined[number].logprobs()[part.start : part.stop]
    return [part.finish(shape, layers) for part in parts]


class _Part:
    """The arrays of one read, while they are being filled."""

    def __init__(self, request: dict[str, Any], positions: slice, num_words: int) -> None:
        self.request = request
        self.start, stop, _ = positions.indices(request["tokens"])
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

    def finish(self, shape: ModelShape, layers: tuple[int, ...]) -> Routing:
        request = self.request
        experts = packing.as_experts(self.words, shape)
        missing = np.flatnonzero(~self.valid)
        experts[missing] = filler(missing + self.start, layers, shape)
        return Routing(
            request_id=request["request_id"],
            token_ids=self.columns["token_id"],
            experts=experts,
            valid=self.valid,
            sampled=self.sampled,
            logprobs=self.columns["logprob"],
            policy_version=self.columns["policy_version"],
            complete=request["complete"],
            shape=shape,
            layers=layers,
            start=self.start,
            num_tokens=request["tokens"],
            step=request["step"],
            group=request["group_id"],
            labels=dict(request["labels"]),
            annotations=dict(request["annotations"]),
            finish_reason=request["finish_reason"],
        )


class _Plan:
    """The winning spans, as plain lists: they are walked one by one."""

    def __init__(self, merged: Merged) -> None:
        spans, segments = merged.spans, merged.segments
        chosen = (
            values[spans.wins] for values in (spans.segment, spans.start, spans.stop, spans.routed, spans.response)
        )
        self._spans = list(zip(*(values.tolist() for values in chosen), strict=True))
        owners = merged.request[spans.segment[spans.wins]]
        self._first_span = np.searchsorted(owners, np.arange(len(merged.first_segment))).tolist()
        self._files = files_of(segments)
        self._row_of_zero = (segments["segment_row"].to_numpy() - segments["start"].to_numpy()).tolist()

    def pieces(self, request: int, part: _Part) -> Iterator[Piece]:
        """Set the part's masks, and yield what must be fetched for it."""
        stretches: list[list[int]] = []  # segment, first and stop within the part
        for segment, start, stop, routed, response in self._spans[slice(*self._first_span[request : request + 2])]:
            low, high = max(start, part.start) - part.start, min(stop, part.stop) - part.start
            if low >= high:
                continue
            part.valid[low:high] = routed
            part.sampled[low:high] = response
            if stretches and stretches[-1][0] == segment and stretches[-1][2] == low:
                stretches[-1][2] = high
            else:
                stretches.append([segment, low, high])
        for segment, low, high in stretches:
            columns = {name: values[low:high] for name, values in part.columns.items()}
            row = self._row_of_zero[segment] + part.start + low
            words = part.words[low:high] if part.words.size else None
            yield Piece(part.request["request_id"], self._files[segment], row, high - low, columns, words)
