"""Expert counts by cell: one file for each commit, so that load is known without a scan of the tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.lake.format import packing, parquet
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.packing import PackedRows, Words
from routelake.lake.format.segment import UNKNOWN
from routelake.lake.format.versions import NEWEST

_LONG_ROWS = 1000  # fewer are quicker to copy than to hand to Arrow column by column
_JOINED_BYTES = 3 << 20

SCHEMA = NEWEST.rollup  # of rollups in memory, and as SQL reads them


@dataclass(frozen=True)
class Cell:
    step: int | None
    labels: tuple[tuple[str, str], ...]
    source: str | None
    captured_at: datetime  # to the minute
    policy_version: int | None
    phase: str
    cached: bool
    attempt: int = 0


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows of one segment, with what decides their cells."""

    rows: PackedRows
    versions: NDArray[np.int64]
    prompt_rows: int  # how many of the first rows are the prompt's, and how many are cached; either may be out of range
    cached_rows: int
    step: int | None
    labels: Iterable[tuple[str, str]]
    source: str | None
    captured_at: datetime
    attempt: int


class Rollup:
    def __init__(self, manifest: Manifest) -> None:
        self._shape = shape = manifest.shape
        self._schema = manifest.version.rollup
        self._labels = set(manifest.rollup_labels)
        self._counts: dict[Cell, NDArray[np.int64]] = defaultdict(
            lambda: np.zeros((shape.num_moe_layers, shape.num_experts), np.int64)
        )

    def __len__(self) -> int:
        return len(self._counts)

    @property
    def cells(self) -> dict[Cell, NDArray[np.int64]]:
        """The counts [L, E] of each cell that has any."""
        return {cell: counts for cell, counts in self._counts.items() if counts.any()}

    def merge(self, cells: Mapping[Cell, NDArray[np.int64]], sign: int = 1) -> "Rollup":
        for cell, counts in cells.items():
            self._counts[cell] += sign * counts
        return self

    def add(self, stretches: Iterable[Stretch], sign: int = 1) -> "Rollup":
        uncounted: dict[Cell, list[Words]] = defaultdict(list)
        for stretch in stretches:
            rows = stretch.rows
            for cell, first, stop in self._cells(stretch):
                valid = rows.valid[first:stop]
                if not valid.any():
                    continue
                if (first, stop) in rows.counts:
                    self._counts[cell] += sign * rows.counts[first, stop].astype(np.int64)
                else:
                    uncounted[cell].append(rows.words[:, first:stop][:, slice(None) if valid.all() else valid])
        for cell, parts in uncounted.items():
            for block in _blocks(parts):
                self._counts[cell] += sign * packing.count(block[0], self._shape, *block[1:])
                del block  # or two would be in memory at once
        return self

    def _cells(self, stretch: Stretch) -> Iterator[tuple[Cell, int, int]]:
        num_rows = len(stretch.rows.valid)
        versions = stretch.versions[:num_rows]
        changes = (np.flatnonzero(versions[1:] != versions[:-1]) + 1).tolist()
        cuts = {
            cut for cut in (0, stretch.prompt_rows, stretch.cached_rows, num_rows, *changes) if 0 <= cut <= num_rows
        }
        labels = tuple(pair for pair in stretch.labels if pair[0] in self._labels)
        minute = stretch.captured_at.replace(second=0, microsecond=0)
        for first, stop in pairwise(sorted(cuts)):
            version = None if versions[first] == UNKNOWN else int(versions[first])
            phase = "prompt" if first < stretch.prompt_rows else "response"
            cached = first < stretch.cached_rows
            cell = Cell(stretch.step, labels, stretch.source, minute, version, phase, cached, stretch.attempt)
            yield cell, first, stop

    def load(self, data: bytes, location: str) -> "Rollup":
        """Add the counts of a stored rollup."""
        table = parquet.decode(data, SCHEMA, location)
        num_layers = self._shape.num_moe_layers
        with parquet.damage_named(location):
            counts = table["tokens"].combine_chunks().flatten().to_numpy()
            counts = counts.reshape(-1, num_layers, self._shape.num_experts)
        cells = (
            table.select([part.name for part in fields(Cell)]).take(np.arange(0, len(table), num_layers)).to_pylist()
        )
        for cell, cell_counts in zip(cells, counts, strict=True):
            self._counts[Cell(**cell | {"labels": tuple(cell["labels"])})] += cell_counts
        return self

    def encode(self, stored: bool = True) -> bytes:
        """A row for each layer of each cell that has tokens. A file that is not stored need not be compressed."""
        shape = self._shape
        cells = self.cells
        repeat = np.repeat(np.arange(len(cells)), shape.num_moe_layers)
        columns: dict[str, Any] = {
            key.name: pa.array([getattr(cell, key.name) for cell in cells], SCHEMA.field(key.name).type).take(repeat)
            for key in fields(Cell)
        }
        columns["layer"] = np.tile(np.array(shape.moe_layers, np.int32), len(cells))
        offsets = np.arange(len(repeat) + 1, dtype=np.int32) * shape.num_experts
        columns["tokens"] = pa.ListArray.from_arrays(offsets, np.array(list(cells.values()), np.int64).reshape(-1))
        schema = self._schema if stored else SCHEMA
        table = parquet.conform(pa.table(columns), schema)
        if stored:
            return parquet.encode(schema, [table], use_dictionary=False, write_statistics=["step", "layer"])
        sink = pa.BufferOutputStream()
        options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
        pq.write_table(table, sink, compression="none", **options)
        return bytes(sink.getvalue())


def _blocks(parts: list[Words]) -> Iterator[list[Words]]:
    """What is counted at once: all long parts as they lie, and the short ones joined."""
    long: list[Words] = []
    held: list[Words] = []
    size = 0
    for part in parts:
        if part.shape[1] >= _LONG_ROWS and part.strides[1] == part.itemsize:
            long.append(part)
            continue
        held.append(part)
        size += part.nbytes
        if size >= _JOINED_BYTES:
            yield [_joined(held)]
            held, size = [], 0
    if held or long:
        yield [*long, _joined(held)] if held else long


def _joined(parts: list[Words]) -> Words:
    return np.concatenate(parts, axis=1, out=np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.int64))
