"""A writer's memory of the rows that it has stored, so that a segment which begins with them can refer to them.

It is a radix tree. Each stored stretch is known by its position and its first rows. A segment follows one stretch
while their rows are equal, looks for one that begins where they differ, and stores what is left as a new stretch.

A stretch may be referred to only while the writer's last commit holds its file. So whatever compaction has seen of the
writer, it has seen either the hold or every reference. The clock only decides when the writer lets go.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format import packing
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.segment import Segment
from routelake.lake.shape import ModelShape
from routelake.lake.write import fingerprints
from routelake.lake.write.fingerprints import BLOCK_ROWS, Prints

MIN_ROWS = 64  # fewer are not worth an entry, nor another row group in each read
HELD_SECONDS = 1800.0
HELD_COMMITS = 1024
IDLE_STEPS = 4  # a commit that nothing has referred to for this many steps is let go: the weights have changed

_MIN_BLOCKS = MIN_ROWS // BLOCK_ROWS
_STRETCH_BYTES = 768  # of a stretch's Python objects, roughly

_Key = tuple[int, bytes]


@dataclass(eq=False)
class Stored:
    """The stretches that one batch stores."""

    stretches: list["Stretch"] = field(default_factory=list)
    nbytes: int = 0
    used_in: int = 0  # as `SharedPrefixes` counts steps
    sequence: int | None = None  # of its commit, while that is held
    landed_at: float = 0.0


@dataclass(eq=False, slots=True)
class Stretch:
    key: _Key
    batch: Stored
    rows: Prints
    logprobs: Prints | None
    file: Mapping[str, Any] = field(default_factory=dict)  # its entry's columns, once they are known
    segment_row: int = 0
    counts: dict[tuple[int, int], NDArray[np.int32]] = field(default_factory=dict)


class Reference(NamedTuple):
    """The beginning of a stretch, as a segment's own rows."""

    segment: Segment
    stretch: Stretch
    hides_logprobs: bool


class SharedPrefixes:
    """For one writer. The caller holds a lock."""

    def __init__(self, shape: ModelShape, max_bytes: int) -> None:
        self._shape, self._max_bytes = shape, max_bytes
        self._held: deque[Stored] = deque()
        self._landed: dict[_Key, Stretch] = {}
        self._pending: dict[_Key, Stretch] = {}  # of batches that are on their way
        self._newest_step = (0, -1)  # with its attempt
        self._num_steps = 0

    def split(self, segment: Segment, batch: Stored) -> tuple[list[Reference], Segment, Stretch | None]:
        """The references that are stored already, the rest, and the stretch by which the rest is remembered."""
        info = segment.info
        if info.num_rows < MIN_ROWS:
            return [], segment, None
        rows, logprobs = fingerprints.of_rows(segment), fingerprints.of_logprobs(segment)
        shareable = (info.stop - 1 - info.start) // BLOCK_ROWS  # the rest holds the last token at least
        references: list[Reference] = []
        rest, done = segment, 0
        while shareable - done >= _MIN_BLOCKS:
            key = rest.info.start, rows[done : done + _MIN_BLOCKS].tobytes()
            stretch = self._pending.get(key) or self._landed.get(key)
            blocks, hides = _common_blocks(stretch, rows[:shareable], logprobs, done) if stretch else (0, False)
            if stretch is None or blocks < _MIN_BLOCKS:
                own = None if logprobs is None else logprobs[0][done:].copy()
                new = self._pending[key] = Stretch(key, batch, rows[done:].copy(), own)
                batch.stretches.append(new)
                batch.nbytes += _STRETCH_BYTES + new.rows.nbytes * (1 if own is None else 2)
                return references, rest, new
            reference, rest = rest.split_at(rest.info.start + blocks * BLOCK_ROWS)
            counted = replace(reference.rows, counts=_Counts(reference.rows, stretch, self._shape))
            references.append(Reference(replace(reference, rows=counted), stretch, hides))
            done += blocks
        return references, rest, None

    def forget_pending(self) -> None:
        self._pending.clear()

    def held_from(self, batch: Stored, sequence: int) -> int | None:
        """The first commit to hold, if `batch` is committed as this number."""
        nbytes, now = batch.nbytes + sum(each.nbytes for each in self._held), time.monotonic()
        for each in self._held:
            assert each.sequence is not None
            is_old = now - each.landed_at > HELD_SECONDS or sequence - each.sequence >= HELD_COMMITS
            if not is_old and nbytes <= self._max_bytes and self._num_steps - each.used_in <= IDLE_STEPS:
                return each.sequence
            nbytes -= each.nbytes
        return sequence if batch.stretches else None

    def note_use(self, batches: list[Stored], newest_step: tuple[int, int]) -> None:
        if newest_step > self._newest_step:
            self._newest_step, self._num_steps = newest_step, self._num_steps + 1
        for each in batches:
            each.used_in = self._num_steps

    def land(self, batch: Stored, sequence: int, held_from: int | None) -> None:
        if batch.stretches:
            batch.sequence, batch.landed_at = sequence, time.monotonic()
            self._held.append(batch)
        for stretch in batch.stretches:
            self._landed[stretch.key] = stretch
            if self._pending.get(stretch.key) is stretch:
                del self._pending[stretch.key]
        self.release(held_from)

    def release(self, held_from: int | None = None) -> None:
        """Forget the commits before this one, or all."""
        while self._held and (held_from is None or (self._held[0].sequence or 0) < held_from):
            batch = self._held.popleft()
            for stretch in batch.stretches:
                if self._landed.get(stretch.key) is stretch:
                    del self._landed[stretch.key]
            batch.sequence, batch.stretches = None, []


def _common_blocks(
    stretch: Stretch, rows: Prints, logprobs: tuple[Prints, NDArray[np.bool_]] | None, first: int
) -> tuple[int, bool]:
    """How many blocks from `first` on are the stretch's, and whether without its logprobs."""
    size = min(len(stretch.rows), len(rows) - first)
    size = _leading(stretch.rows[:size] == rows[first : first + size])
    unknown = size if logprobs is None else _leading(logprobs[1][first : first + size])
    if logprobs is not None and stretch.logprobs is not None:
        equal = _leading(stretch.logprobs[:size] == logprobs[0][first : first + size])
        if equal >= unknown:
            return equal, False
    return unknown, stretch.logprobs is not None


def _leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


class _Counts(Mapping[tuple[int, int], NDArray[np.int32]]):
    """A reference's expert counts, for any range of rows that is asked for. The stretch keeps them for the next."""

    def __init__(self, rows: PackedRows, stretch: Stretch, shape: ModelShape) -> None:
        self._rows, self._stretch, self._shape = rows, stretch, shape

    def __contains__(self, rows: Any) -> bool:
        """Not a range so short that its counts are a good share of its size, nor ever new ones."""
        known = self._stretch.counts
        is_long = (rows[1] - rows[0]) * self._shape.top_k >= 16 * self._shape.num_experts
        return rows in known or (is_long and len(known) < 4)

    def __getitem__(self, rows: tuple[int, int]) -> NDArray[np.int32]:
        if rows not in self._stretch.counts:
            words, valid = self._rows.words[:, slice(*rows)], self._rows.valid[slice(*rows)]
            words = words if valid.all() else np.compress(valid, words, axis=1)
            counts = self._stretch.counts[rows] = packing.count(words, self._shape).astype(np.int32)
            self._stretch.batch.nbytes += counts.nbytes
        return self._stretch.counts[rows]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._stretch.counts)

    def __len__(self) -> int:
        return len(self._stretch.counts)
