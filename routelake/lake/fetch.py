"""Fetching rows and columns of token files by byte range, with every checksum verified."""

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.lake import parquet
from routelake.lake.errors import FormatError
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map
from routelake.lake.token_file import NULL_AS, TokenFile

_MAX_GAP = 16 << 10  # unwanted bytes worth fetching to save a request
_JOB_BYTES = 4 << 20  # what one thread fetches before it decodes
_CACHED_FOOTERS = 256


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a file, and the arrays to fill with them."""

    request_id: str
    file: TokenFile
    row: int
    count: int
    columns: dict[str, NDArray[Any]]  # token_id, logprob or policy_version
    words: NDArray[np.int64] | None = None  # [count, word columns]; left undefined where routing is missing


def files_of(segments: pa.Table) -> list[TokenFile]:
    """Each segment's file."""
    return list(map(TokenFile, *(segments[part.name].to_pylist() for part in fields(TokenFile))))


class _Footer:
    def __init__(self, data: bytes) -> None:
        self.metadata = metadata = parquet.open_file(data).metadata
        self.first_rows = [0, *accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]
        self.columns = {metadata.schema.column(n).path: n for n in range(metadata.num_columns)}

    def byte_ranges(self, row_group: int, columns: Iterable[str]) -> list[tuple[int, int]]:
        group = self.metadata.row_group(row_group)
        chunks = (group.column(self.columns[name]) for name in columns)
        starts = ((chunk.dictionary_page_offset or chunk.data_page_offset, chunk) for chunk in chunks)
        return [(start, start + chunk.total_compressed_size) for start, chunk in starts]


@dataclass(frozen=True)
class _RowGroup:
    number: int
    pieces: list[Piece]
    columns: list[str]
    byte_ranges: list[tuple[int, int]]


@dataclass(frozen=True)
class _Job:
    file: TokenFile
    footer: _Footer
    row_groups: list[_RowGroup]


class Fetcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._footer = lru_cache(_CACHED_FOOTERS)(self._read_footer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._store,)

    def fill(self, pieces: Iterable[Piece], word_columns: Sequence[str] = ()) -> None:
        by_file: dict[TokenFile, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_file[piece.file].append(piece)
        plans = parallel_map(lambda file: self._plan(file, by_file[file], word_columns), by_file)
        parallel_map(lambda job: self._run(job, word_columns), (job for plan in plans for job in plan))

    def whole(self, file: TokenFile) -> bytes:
        """A file whose size and footer are as they were written."""
        data = self._store.get(file.file)
        if TokenFile.describe(file.file, data) != file:
            cause = "its footer fails its checksum" if len(data) == file.file_size else "its size has changed"
            raise FormatError(f"{self._store.locate(file.file)} is damaged: {cause}")
        return data

    def row_group(self, file: TokenFile, number: int, schema: pa.Schema) -> pa.Table:
        with parquet.damage_named(self._store.locate(file.file)):
            footer = self._footer(file)
            reader = self._open(file, footer, footer.byte_ranges(number, footer.columns))
            return parquet.conform(reader.read_row_group(number, schema.names, use_threads=False), schema)

    def _open(self, file: TokenFile, footer: _Footer, spans: Iterable[tuple[int, int]]) -> pq.ParquetFile:
        # Arrow reads from an image of the file in which only the wanted ranges are filled. The rest is never touched,
        # and so takes no memory.
        image = np.empty(file.file_size, np.uint8)
        for start, stop in _coalesce(spans):
            data = self._store.get(file.file, (start, stop))
            if len(data) != stop - start:
                raise ValueError("it is cut short")
            image[start:stop] = np.frombuffer(data, np.uint8)
        return parquet.open_file(image, footer.metadata)

    def _read_footer(self, file: TokenFile) -> _Footer:
        data = self._store.get(file.file, (file.file_size - file.footer_size, file.file_size))
        if zlib.crc32(data) != file.footer_crc:
            raise ValueError("it is cut short" if len(data) < file.footer_size else "its footer fails its checksum")
        return _Footer(data)

    def _plan(self, file: TokenFile, pieces: list[Piece], word_columns: Sequence[str]) -> list[_Job]:
        with self._blamed(file, pieces):
            footer = self._footer(file)
            by_group: dict[int, list[Piece]] = defaultdict(list)
            for piece in pieces:
                first = bisect_right(footer.first_rows, piece.row) - 1
                for number in range(first, bisect_right(footer.first_rows, piece.row + piece.count - 1)):
                    by_group[number].append(piece)
            jobs: list[_Job] = []
            size = _JOB_BYTES
            for number, held in sorted(by_group.items()):
                columns = sorted({name for piece in held for name in piece.columns})
                columns += word_columns if any(piece.words is not None for piece in held) else ()
                if size >= _JOB_BYTES:
                    jobs.append(_Job(file, footer, []))
                    size = 0
                ranges = footer.byte_ranges(number, columns)
                jobs[-1].row_groups.append(_RowGroup(number, held, columns, ranges))
                size += sum(stop - start for start, stop in ranges)
            return jobs

    def _run(self, job: _Job, word_columns: Sequence[str]) -> None:
        with self._blamed(job.file, [piece for group in job.row_groups for piece in group.pieces]):
            reader = self._open(job.file, job.footer, (span for group in job.row_groups for span in group.byte_ranges))
        for group in job.row_groups:
            with self._blamed(job.file, group.pieces):
                first, stop = job.footer.first_rows[group.number : group.number + 2]
                table = reader.read_row_group(group.number, group.columns, use_threads=False)
                if any(len(values) != stop - first for values in table.columns):
                    raise ValueError(f"row group {group.number} has lost rows")
                _distribute(table, first, group.pieces, word_columns)

    @contextmanager
    def _blamed(self, file: TokenFile, pieces: list[Piece]) -> Iterator[None]:
        try:
            with parquet.damage_named(self._store.locate(file.file)):
                yield
        except (FormatError, MissingObjectError) as error:
            names = sorted({piece.request_id for piece in pieces})
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise FormatError(f"cannot read request {', '.join(map(repr, names[:5]))}{more}: {error}") from error


def _coalesce(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= _MAX_GAP:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


def _distribute(table: pa.Table, first_row: int, pieces: list[Piece], word_columns: Sequence[str]) -> None:
    """Copy one row group's share of each piece into that piece's arrays."""
    size = len(table)
    values = {name: parquet.filled(table[name], null) for name, null in NULL_AS.items() if name in table.schema.names}
    if any(piece.words is not None for piece in pieces):
        # Padded: with columns a power of two apart, the transposition below thrashes the cache and takes 3x as long.
        words = np.empty((len(word_columns), size + 8), np.int64)[:, :size]
        for index, name in enumerate(word_columns):
            words[index] = np.frombuffer(_only_chunk(table[name]).buffers()[1], np.int64, size)
    for piece in pieces:
        low, high = max(piece.row, first_row), min(piece.row + piece.count, first_row + size)
        source, target = slice(low - first_row, high - first_row), slice(low - piece.row, high - piece.row)
        for name, array in piece.columns.items():
            array[target] = values[name][source]
        if piece.words is not None:
            piece.words[target] = words[:, source].T


def _only_chunk(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
