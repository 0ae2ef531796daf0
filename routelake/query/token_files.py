"""Token files as DuckDB reads them: by byte range, and with every byte that it decodes verified first."""

import zlib
from bisect import bisect_right
from functools import partial

import pyarrow.parquet as pq

from routelake.errors import FormatError
from routelake.lake.format import parquet
from routelake.lake.format.token_file import TokenFile
from routelake.lake.store import Store
from routelake.query import pages
from routelake.query.bridge import Source, footer_apart
from routelake.query.file_cache import FileCache

_UNREAD = "request_id"  # no view decodes it
_KEPT_BYTES = 2048  # a row group's positions take less, and `routing` reads them again for each layer


class _Footer:
    def __init__(self, data: bytes) -> None:
        self.metadata = metadata = parquet.open_file(data).metadata
        self.kept: dict[tuple[int, int], bytes] = {}  # short ranges that were verified
        self._groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self._group_starts = [_start(group.column(0)) for group in self._groups]
        self._columns = range(metadata.num_columns)
        self._first_columns = (0, 0)  # of the last two reads. A scan wants the same of each row group.

    def chunks(self, start: int, stop: int) -> list[tuple[int, int, pq.ColumnChunkMetaData]]:
        """The start, the column and the description of each column chunk that has bytes in this range."""
        number = max(bisect_right(self._group_starts, start) - 1, 0)
        chunk_of = self._groups[number].column
        for column in self._first_columns:
            if _start(chunk_of(column)) == start:
                break
        else:
            column = max(bisect_right(self._columns, start, key=lambda each: _start(chunk_of(each))) - 1, 0)
            self._first_columns = (self._first_columns[1], column)
        found = []
        while number < len(self._groups) and (begins := _start(chunk := self._groups[number].column(column))) < stop:
            found.append((begins, column, chunk))
            number, column = (number, column + 1) if column + 1 in self._columns else (number + 1, 0)
        return found


def verified(store: Store, file: TokenFile, cache: FileCache) -> Source:
    """The commit vouches for the footer, and the footer for the pages."""
    # Fetched now: a file that is gone must fail while it is opened, when another can still stand in for it.
    tail = cache.fetched(file.file, partial(_fetch_footer, store, file))
    known: _Footer | None = None

    def read(start: int, stop: int) -> bytes:
        nonlocal known
        footer = known = known or cache.parsed(file.file, partial(_Footer, tail))
        if data := footer.kept.get((start, stop)):
            return data
        chunks = footer.chunks(start, stop)
        low = min(start, chunks[0][0]) if chunks else start
        high = max(stop, chunks[-1][0] + chunks[-1][2].total_compressed_size) if chunks else stop
        data, schema = _fetch(store, file, low, high), footer.metadata.schema
        for begins, number, chunk in chunks:
            column = schema.column(number)
            nullable = column.max_definition_level > 0
            if not pages.is_intact(data, begins - low, chunk, nullable) and column.name != _UNREAD:
                raise _damaged(store, file, f"column {column.name} fails its checks from byte {begins} on")
        data = data[start - low : stop - low]
        if len(data) <= _KEPT_BYTES:
            footer.kept[start, stop] = data
        return data

    return footer_apart(Source(file.file_size - file.footer_size, read), tail)


def _start(chunk: pq.ColumnChunkMetaData) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


def _fetch_footer(store: Store, file: TokenFile) -> bytes:
    data = _fetch(store, file, file.file_size - file.footer_size, file.file_size)
    if zlib.crc32(data) != file.footer_crc:
        raise _damaged(store, file, "its footer fails its checksum")
    return data


def _fetch(store: Store, file: TokenFile, start: int, stop: int) -> bytes:
    data = store.get(file.file, (start, stop))
    if len(data) != stop - start:
        raise _damaged(store, file, "it is cut short")
    return data


def _damaged(store: Store, file: TokenFile, cause: str) -> FormatError:
    return FormatError(f"{store.locate(file.file)} is damaged: {cause}")
