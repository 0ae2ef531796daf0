"""Decide which gathered rows can be trusted, and join a request's pieces. This runs on the append thread."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import itemgetter, lt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.kernels.layout import BAD_WORD, Layout
from routelake.lake.format.packing import PackedRows

NOT_RECORDED = "no recorded step wrote their KV slots"
MOVED = "their KV block held other tokens"
NOT_COMPUTED = "the engine did not compute them, or named no block for them"
NO_ROOM = "dropped because the recorder's staging was full"
ABORTED = "dropped on abort"


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive rows of one request, gathered at one time. Its spans run from each of `cuts` to the next."""

    cuts: Sequence[int]
    words: NDArray[np.int64] | None  # as the finish kernel left them: [C, rows], then each span's counts
    first_epochs: Sequence[int]  # of each of its blocks; older rows are a former owner's


@dataclass(frozen=True, slots=True)
class Rows:
    packed: PackedRows
    policy_version: int | NDArray[np.int64] | None
    missing_reason: str | None
    num_dropped: int


@dataclass(frozen=True)
class RowChecker:
    layout: Layout
    page_size: int
    layer_numbers: Sequence[int]
    versions: Sequence[tuple[int, int]]  # (first epoch, policy version)

    def join(self, pieces: Sequence[Piece], token_ids: NDArray[np.int64], start: int) -> Rows:
        """The rows of positions `start` to N - 2. Those that no piece covers are missing, and a later piece wins."""
        layout, stop = self.layout, max(len(token_ids) - 1, start)
        if len(pieces) == 1 and (rows := self._flawless(pieces[0], token_ids, start, stop)):
            return rows
        valid, versions = np.zeros(stop - start, np.bool_), np.full(stop - start, -1, np.int64)
        words: NDArray[np.int64] | None = None
        counts: dict[tuple[int, int], NDArray[Any]] = {}
        reasons: list[str] = []
        num_covered = num_dropped = 0
        for number, piece in enumerate(pieces):
            base, end = piece.cuts[0], piece.cuts[-1]
            first, last = max(base, start), min(end, stop, *(later.cuts[0] for later in pieces[number + 1 :]))
            if first >= last:
                continue
            num_covered += last - first
            if piece.words is None:
                num_dropped += last - first
                reasons.append(NO_ROOM)
                continue
            columns, span_counts = self._columns_and_counts(piece.words, piece.cuts)
            columns = columns[:, first - base : last - base]
            blocks = np.arange(first, last) // self.page_size - base // self.page_size
            tags = np.where(columns[-1] >= np.array(piece.first_epochs)[blocks], columns[-2], 0)
            good = self._check_tags(tags, token_ids[first:last], first, reasons)
            if not self._all_counted(span_counts, end - base):
                good &= self._check_ids(columns[:-2], good, reasons)
            elif (first, last) == (base, end) and good.all():
                counts |= self._by_span(piece.cuts, span_counts, start)

            here = slice(first - start, last - start)
            valid[here] = good
            versions[here] = np.where(good, self._versions(columns[-1]), -1)
            if (first, last) == (start, stop):
                words = columns[:-2]
            else:
                words = np.zeros((layout.tag_column, stop - start), np.int64) if words is None else words
                words[:, here] = columns[:-2]
        if num_covered < stop - start:
            reasons.append(NOT_COMPUTED)
        if words is None:
            words = np.broadcast_to(np.zeros(stop - start, np.int64), (layout.tag_column, stop - start))
        reason = "; ".join(dict.fromkeys(reasons)) or None
        return Rows(PackedRows(words, valid, counts), _simplest(versions), reason, num_dropped)

    def _flawless(self, piece: Piece, token_ids: NDArray[np.int64], start: int, stop: int) -> Rows | None:
        """The usual case, where all rows are good and of one policy version, in four calls that release the GIL.

        `join` makes 30. Passing the GIL to and fro costs the engine's thread many times what the work does.
        """
        if piece.words is None or (piece.cuts[0], piece.cuts[-1]) != (start, stop):
            return None
        columns, span_counts = self._columns_and_counts(piece.words, piece.cuts)
        block_starts = [0, *range(self.page_size - start % self.page_size, stop - start, self.page_size)]
        oldest = np.minimum.reduceat(columns[-1], block_starts).tolist()
        ends = min(oldest), int(columns[-1].max())
        first, last = (bisect_right(self.versions, epoch, key=itemgetter(0)) - 1 for epoch in ends)
        if (
            first != last
            or any(map(lt, oldest, piece.first_epochs))
            or not self._all_counted(span_counts, stop - start)
        ):
            return None
        if not _position_tags(stop.bit_length()).startswith((columns[-2] - token_ids[start:stop]).data, 8 * start):
            return None
        valid, version = np.frombuffer(bytearray(b"\1") * (stop - start), np.bool_), self.versions[first][1]
        packed = PackedRows(columns[:-2], valid, self._by_span(piece.cuts, span_counts, start))
        return Rows(packed, None if version < 0 else version, None, 0)

    def _columns_and_counts(self, words: NDArray[np.int64], cuts: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        layout = self.layout
        num_words = layout.num_columns * (cuts[-1] - cuts[0])
        span_counts = words[num_words:].view(np.int32).reshape(len(cuts) - 1, -1)
        columns = words[:num_words].reshape(layout.num_columns, -1)
        return columns, span_counts[:, : layout.num_layers * layout.num_experts]

    def _all_counted(self, span_counts: NDArray[Any], num_rows: int) -> bool:
        return bool(span_counts.sum() == num_rows * self.layout.num_layers * self.layout.top_k)

    def _by_span(self, cuts: Sequence[int], span_counts: NDArray[Any], start: int) -> dict[tuple[int, int], Any]:
        spans = zip(pairwise(cuts), span_counts, strict=True)
        return {
            (left - start, right - start): cells.reshape(self.layout.num_layers, -1) for (left, right), cells in spans
        }

    def _versions(self, epochs: NDArray[np.int64]) -> NDArray[np.int64]:
        oldest = bisect_right(self.versions, epochs.min(), key=itemgetter(0)) - 1
        firsts, versions = np.array(self.versions[oldest:], np.int64).T
        return np.asarray(versions[np.searchsorted(firsts, epochs, "right") - 1])

    def _check_tags(
        self, tags: NDArray[np.int64], token_ids: NDArray[np.int64], first: int, reasons: list[str]
    ) -> NDArray[np.bool_]:
        """One unexpected tag voids its block: a sibling rollout's rows often match on the others by chance."""
        positions = np.arange(first, first + len(tags))
        good: NDArray[np.bool_] = tags == (positions + 1) << 32 | token_ids & 0xFFFFFFFF
        if good.all():
            return good
        wrong = tags[~good]
        if not wrong.all():
            reasons.append(NOT_RECORDED)
        if wrong.any():
            reasons.append(MOVED)
        blocks = positions // self.page_size
        return ~np.isin(blocks, blocks[~good])

    def _check_ids(self, words: NDArray[np.int64], tagged: NDArray[np.bool_], reasons: list[str]) -> NDArray[np.bool_]:
        bad = (words[:: self.layout.words_per_layer] == BAD_WORD) & tagged
        layers = [self.layer_numbers[index] for index in np.flatnonzero(bad.any(1)).tolist()]
        if layers:
            reasons.append(f"{name_layers(layers)} gave no ids, or ids out of range or repeated")
        return np.asarray(~bad.any(0))


@cache
def _position_tags(bits: int) -> bytes:
    """The tags of the positions that have up to so many bits, less their token ids."""
    return (np.arange(1, (1 << bits) + 1, dtype=np.int64) << 32).tobytes()


def name_layers(layers: Sequence[int]) -> str:
    more = f" and {len(layers) - 8} more" if len(layers) > 8 else ""
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers[:8]))}{more}"


def _simplest(versions: NDArray[np.int64]) -> int | NDArray[np.int64] | None:
    if not len(versions) or versions.max() < 0:
        return None
    return int(versions[0]) if versions.min() == versions.max() else versions
