"""Token files as DuckDB reads them: by byte range, and with every byte that it decodes verified first."""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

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


class _Chunk(NamedTuple):
    row_group: int
    column: int
    start: int
    stop: int
    described: pq.ColumnChunkMetaData


class _Footer:
    def __init__(self, data: bytes) -> None:
        self.metadata = metadata = parquet.open_file(data).metadata
        self.schema = metadata.schema
        self._group_starts = [_start(metadata.row_group(n).column(0)) for n in range(metadata.num_row_groups)]

    def chunks(self, start: int, stop: int) -> Iterator[_Chunk]:
        """The column chunks that have bytes in this range."""
        columns = range(self.metadata.num_columns)
        for number in range(max(bisect_right(self._group_starts, start) - 1, 0), len(self._group_starts)):
            chunk_of = self.metadata.row_group(number).column
            first = bisect_right(columns, start, key=lambda column: _start(chunk_of(column)))
            for column in columns[max(first - 1, 0) :]:
                chunk = chunk_of(column)
                if (begins := _start(chunk)) >= stop:
                    return
                yield _Chunk(number, column, begins, begins + chunk.total_compressed_size, chunk)


def verified(store: Store, file: TokenFile, cache: FileCache) -> Source:
    """The commit vouches for the footer, and the footer for the pages. An open file holds no footer in memory."""
    footer = partial(cache.fetched, file.file, partial(_fetch_footer, store, file))

    def fetch(start: int, stop: int) -> bytes:
        known = cache.parsed(file.file, lambda: _Footer(footer()))
        chunks = list(known.chunks(start, stop))
        low = min(start, chunks[0].start) if chunks else start
        data = _fetch(store, file, low, max(stop, chunks[-1].stop) if chunks else stop)
        for chunk in chunks:
            column = known.schema.column(chunk.column)
            if column.name != _UNREAD and not pages.is_intact(
                data, chunk.start - low, chunk.described, column.max_definition_level > 0
            ):
                raise _damaged(store, file, f"column {column.name} of row group {chunk.row_group} fails its checks")
        return data[start - low : stop - low]

    def read(start: int, stop: int) -> bytes:
        if stop - start > _KEPT_BYTES:
            return fetch(start, stop)
        return cache.fetched((file.file, start, stop), partial(fetch, start, stop))

    footer()  # a file that is gone fails while it is opened, when another can still stand in for it
    return footer_apart(Source(file.file_size - file.footer_size, read), footer, file.footer_size)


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
