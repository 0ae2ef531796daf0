"""Fetching rows and columns of token files by byte range, with every checksum verified."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from types import MappingProxyType

import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.parquet_files import ParquetFiles
from routelake.lake.format import parquet
from routelake.lake.format.footer import Footer
from routelake.lake.format.hot_objects import Record
from routelake.lake.format.token_file import ROW_GROUP_TOKENS, TokenFile, row_groups_for
from routelake.lake.read.hot_pieces import fill_from_tier
from routelake.lake.read.piece import Piece, distribute
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import MAX_THREADS, map_on_cores, num_cores, one_core, parallel_map

__all__ = ["Fetcher", "Piece", "files_of"]

_JOB_BYTES = 4 << 20  # what one thread fetches before it decodes
_DECODED_VALUES = 1 << 19  # at a time. Fewer are mostly Python's overhead, and more leave the cache.
_FOOTER_HEAD, _SCHEMA_BYTES, _FOOTER_BYTES = 200, 16, 62  # about: once, for a column, and for it in each row group
_OTHER_COLUMNS = 6  # beside the layers' words
_ALL_ROWS = range(2**63 - 1)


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
    hot_records: Mapping[str, Record | None] = MappingProxyType({})  # that one read has fetched ahead

    @property
    def store(self) -> Store:
        return self._store

    def fill(self, pieces: Iterable[Piece], word_columns: Sequence[str] = (), all_layers: bool = False) -> None:
        """Rows that several pieces name are fetched and decoded once."""
        by_file: dict[TokenFile, list[Piece]] = defaultdict(list)
        for piece in fill_from_tier(self._store.hot_tier, self.hot_records, pieces, word_columns):
            by_file[piece.file].append(piece)

        def begin(file: TokenFile) -> list[_Job]:
            """Most files are one job, and decoding it at once fills the wait for the other files' footers."""
            held = by_file[file]
            with self._blamed(file, held):
                at_once = all_layers and _is_mostly_wanted(file, held, len(word_columns))
                image, footer = self.image_and_footer(file) if at_once else (None, self.footer(file))
                jobs = _jobs(file, footer, held, word_columns)
            if not at_once and len(jobs) > 1:
                return jobs
            for job in jobs:
                self._run(job, word_columns, image, cores=max(num_cores() // len(by_file), 1))
            return []

        left = [job for jobs in parallel_map(begin, by_file) for job in jobs]
        parallel_map(lambda job: self._run(job, word_columns), left)

    def _run(self, job: _Job, word_columns: Sequence[str], image: pa.Buffer | None = None, cores: int = 1) -> None:
        """Its row groups are cut into at least as many sets as it has `cores` to itself."""
        if image is None:
            with self._blamed(job.file, [piece for held in job.pieces.values() for piece in held]):
                image = self.image(job.file, job.byte_ranges)

        def decode(numbers: list[int]) -> None:
            with one_core():
                try:
                    with parquet.damage_named(job.file.file):
                        _decode(image, job, numbers, word_columns)
                except FormatError:  # again one by one, to name only the requests that are hit
                    for number in numbers:
                        rows = range(*job.footer.first_rows[number : number + 2])
                        with self._blamed(job.file, job.pieces[number], rows):
                            _decode(image, job, [number], word_columns)

        map_on_cores(decode, _neighbours(job, math.ceil(len(job.pieces) / cores)), MAX_THREADS)

    @contextmanager
    def _blamed(self, file: TokenFile, pieces: list[Piece], rows: range = _ALL_ROWS) -> Iterator[None]:
        try:
            with parquet.damage_named(self._store.locate(file.file)):
                yield
        except (FormatError, MissingObjectError) as error:
            names = sorted({name for piece in pieces for name in piece.requests_in(rows)})
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise FormatError(f"cannot read request {', '.join(map(repr, names[:5]))}{more}: {error}") from error


def _is_mostly_wanted(file: TokenFile, pieces: list[Piece], num_words: int) -> bool:
    """A guess from the footer's size. Such a file comes in one request, with its footer, and not in two."""
    stretches = {(piece.row, piece.count): 1 + len(piece.others) for piece in pieces if piece.words is not None}
    if not stretches or file.file_size > 2 * _JOB_BYTES:
        return False
    rows = reached = 0
    for row, count in sorted(stretches):
        rows, reached = rows + max(row + count - max(row, reached), 0), max(row + count, reached)
    length = sum(count for _, count in stretches) / sum(stretches.values())
    in_a_group = max(length / row_groups_for(int(length)), ROW_GROUP_TOKENS)
    columns = num_words + _OTHER_COLUMNS
    row_groups = (file.footer_size - _FOOTER_HEAD - _SCHEMA_BYTES * columns) / (_FOOTER_BYTES * columns)
    return math.ceil(rows / in_a_group) >= 0.75 * row_groups


def _jobs(file: TokenFile, footer: Footer, pieces: list[Piece], word_columns: Sequence[str]) -> list[_Job]:
    by_group: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        first = bisect_right(footer.first_rows, piece.row) - 1
        for number in range(first, bisect_right(footer.first_rows, piece.row + piece.count - 1)):
            by_group[number].append(piece)
    plain = sorted({name for piece in pieces for name in piece.columns})
    jobs: list[_Job] = []
    size = 0
    for number, held in sorted(by_group.items()):
        columns = [*plain, *word_columns] if any(piece.words is not None for piece in held) else plain
        if not jobs or size >= _JOB_BYTES or columns != jobs[-1].columns:
            jobs.append(_Job(file, footer, columns, {}, []))
            runs, size = footer.column_runs(columns), 0
        ranges = footer.byte_ranges(number, runs)
        jobs[-1].pieces[number] = held
        jobs[-1].byte_ranges.extend(ranges)
        size += sum(stop - start for start, stop in ranges)
    return jobs


def _neighbours(job: _Job, most: int) -> list[list[int]]:
    """The job's row groups in consecutive sets, each worth one call of the decoder."""
    sets: list[list[int]] = []
    first_rows, max_rows = job.footer.first_rows, _DECODED_VALUES // max(len(job.columns), 1)
    for number in job.pieces:
        follows = sets and sets[-1][-1] == number - 1 and len(sets[-1]) < most
        if follows and first_rows[number + 1] - first_rows[sets[-1][0]] <= max_rows:
            sets[-1].append(number)
        else:
            sets.append([number])
    return sets


def _decode(image: pa.Buffer, job: _Job, numbers: list[int], word_columns: Sequence[str]) -> None:
    first, stop = job.footer.first_rows[numbers[0]], job.footer.first_rows[numbers[-1] + 1]
    table = parquet.open_file(image, job.footer.metadata).read_row_groups(numbers, job.columns, use_threads=False)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if any(len(values) != stop - first for values in columns.values()):
        raise ValueError(f"row group {numbers[0]} has lost rows")
    pieces = list(dict.fromkeys(piece for number in numbers for piece in job.pieces[number]))
    distribute(columns, range(first, stop), pieces, word_columns)
