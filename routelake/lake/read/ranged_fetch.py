"""Fetching rows and columns of token files by byte range, with every checksum verified."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.errors import FormatError
from routelake.lake.catalog.parquet_files import ParquetFiles
from routelake.lake.format import parquet
from routelake.lake.format.footer import Footer
from routelake.lake.format.token_file import NULL_AS, TokenFile
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import one_core, parallel_map

_JOB_BYTES = 4 << 20  # what one thread fetches before it decodes
_DECODED_VALUES = 1 << 20  # at a time. Fewer are mostly Python's overhead, and more leave the cache.


@dataclass(frozen=True, eq=False)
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
    places = list(zip(*(segments[part.name].to_pylist() for part in fields(TokenFile)), strict=True))
    files = {place: TokenFile(*place) for place in set(places)}
    return [files[place] for place in places]


@dataclass(frozen=True)
class _Job:
    file: TokenFile
    footer: Footer
    columns: list[str]
    pieces: dict[int, list[Piece]]  # by row group, in order
    byte_ranges: list[tuple[int, int]]


class Fetcher(ParquetFiles):
    @property
    def store(self) -> Store:
        return self._store

    def fill(self, pieces: Iterable[Piece], word_columns: Sequence[str] = ()) -> None:
        by_file: dict[TokenFile, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_file[piece.file].append(piece)

        def begin(file: TokenFile) -> list[_Job]:
            """Most files are one job, and decoding it at once fills the wait for the other files' footers."""
            jobs = self._plan(file, by_file[file], word_columns)
            if len(jobs) == 1:
                self._run(jobs.pop(), word_columns)
            return jobs

        left = [job for jobs in parallel_map(begin, by_file) for job in jobs]
        parallel_map(lambda job: self._run(job, word_columns), left)

    def _plan(self, file: TokenFile, pieces: list[Piece], word_columns: Sequence[str]) -> list[_Job]:
        with self._blamed(file, pieces):
            footer = self.footer(file)
            by_group: dict[int, list[Piece]] = defaultdict(list)
            for piece in pieces:
                first = bisect_right(footer.first_rows, piece.row) - 1
                for number in range(first, bisect_right(footer.first_rows, piece.row + piece.count - 1)):
                    by_group[number].append(piece)
            jobs: list[_Job] = []
            size = 0
            for number, held in sorted(by_group.items()):
                columns = sorted({name for piece in held for name in piece.columns})
                columns += word_columns if any(piece.words is not None for piece in held) else ()
                if not jobs or size >= _JOB_BYTES or columns != jobs[-1].columns:
                    jobs.append(_Job(file, footer, columns, {}, []))
                    runs, size = footer.column_runs(columns), 0
                ranges = footer.byte_ranges(number, runs)
                jobs[-1].pieces[number] = held
                jobs[-1].byte_ranges.extend(ranges)
                size += sum(stop - start for start, stop in ranges)
            return jobs

    def _run(self, job: _Job, word_columns: Sequence[str]) -> None:
        with self._blamed(job.file, [piece for held in job.pieces.values() for piece in held]):
            reader = self.open(job.file, job.footer, job.byte_ranges)
        with one_core():
            for numbers in _neighbours(job):
                try:
                    with parquet.damage_named(job.file.file):
                        _decode(reader, job, numbers, word_columns)
                except FormatError:  # again one by one, to name only the requests that are hit
                    for number in numbers:
                        with self._blamed(job.file, job.pieces[number]):
                            _decode(reader, job, [number], word_columns)

    @contextmanager
    def _blamed(self, file: TokenFile, pieces: list[Piece]) -> Iterator[None]:
        try:
            with parquet.damage_named(self._store.locate(file.file)):
                yield
        except (FormatError, MissingObjectError) as error:
            names = sorted({piece.request_id for piece in pieces})
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise FormatError(f"cannot read request {', '.join(map(repr, names[:5]))}{more}: {error}") from error


def _neighbours(job: _Job) -> list[list[int]]:
    """The job's row groups in consecutive sets, each worth one call of the decoder."""
    sets: list[list[int]] = []
    first_rows, max_rows = job.footer.first_rows, _DECODED_VALUES // max(len(job.columns), 1)
    for number in job.pieces:
        if sets and sets[-1][-1] == number - 1 and first_rows[number + 1] - first_rows[sets[-1][0]] <= max_rows:
            sets[-1].append(number)
        else:
            sets.append([number])
    return sets


def _decode(reader: pq.ParquetFile, job: _Job, numbers: list[int], word_columns: Sequence[str]) -> None:
    first, stop = job.footer.first_rows[numbers[0]], job.footer.first_rows[numbers[-1] + 1]
    table = reader.read_row_groups(numbers, job.columns, use_threads=False)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if any(len(values) != stop - first for values in columns.values()):
        raise ValueError(f"row group {numbers[0]} has lost rows")
    pieces = list(dict.fromkeys(piece for number in numbers for piece in job.pieces[number]))
    _distribute(columns, range(first, stop), pieces, word_columns)


def _distribute(
    columns: dict[str, pa.ChunkedArray], rows: range, pieces: list[Piece], word_columns: Sequence[str]
) -> None:
    """Copy these rows' share of each piece into that piece's arrays."""
    first_row, size = rows.start, len(rows)
    values = {name: parquet.filled(columns[name], null) for name, null in NULL_AS.items() if name in columns}
    if any(piece.words is not None for piece in pieces):
        # Padded: with columns a power of two apart, the transposition below thrashes the cache and takes 3x as long.
        words = np.empty((len(word_columns), size + 8), np.int64)[:, :size]
        for index, name in enumerate(word_columns):
            words[index] = np.frombuffer(_only_chunk(columns[name]).buffers()[1], np.int64, size)
    for piece in pieces:
        low, high = max(piece.row, first_row), min(piece.row + piece.count, first_row + size)
        source, target = slice(low - first_row, high - first_row), slice(low - piece.row, high - piece.row)
        for name, array in piece.columns.items():
            array[target] = values[name][source]
        if piece.words is not None:
            piece.words[target] = words[:, source].T


def _only_chunk(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
