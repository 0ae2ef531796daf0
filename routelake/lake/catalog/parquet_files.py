"""Reading the Parquet files that the catalog lists, whole or by byte range. Their entries vouch for their footers."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from routelake.errors import FormatError
from routelake.lake.format import parquet
from routelake.lake.format.footer import Footer
from routelake.lake.format.token_file import TokenFile
from routelake.lake.store import Store
from routelake.lake.threads import make_forks_wait_for_arrow

_MAX_GAP = 16 << 10  # unwanted bytes worth fetching to save a request
_CACHED_FOOTERS = 256


class ParquetFiles:
    def __init__(self, store: Store) -> None:
        make_forks_wait_for_arrow()  # here, since every reader has one of these, also one that came in a pickle
        self._store = store
        self.footer = lru_cache(_CACHED_FOOTERS)(self._read_footer)  # it takes no lock, so a fork cannot leave one held

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store,)

    def whole(self, file: TokenFile) -> bytes:
        """A file whose size and footer are as they were written."""
        data = self._store.get(file.file)
        if TokenFile.describe(file.file, data) != file:
            cause = "its footer fails its checksum" if len(data) == file.file_size else "its size has changed"
            raise FormatError(f"{self._store.locate(file.file)} is damaged: {cause}")
        return data

    def row_group(self, file: TokenFile, number: int, schema: pa.Schema) -> pa.Table:
        with parquet.damage_named(self._store.locate(file.file)):
            footer = self.footer(file)
            reader = self.open(file, footer, footer.byte_ranges(number, footer.column_runs(footer.columns)))
            return parquet.conform(reader.read_row_group(number, schema.names, use_threads=False), schema)

    def open(self, file: TokenFile, footer: Footer, spans: Iterable[tuple[int, int]]) -> pq.ParquetFile:
        """An image of the file with only these ranges filled. The rest is never touched, and takes no memory."""
        image = np.empty(file.file_size, np.uint8)
        for start, stop in _coalesce(spans):
            data = self._store.get(file.file, (start, stop))
            if len(data) != stop - start:
                raise ValueError("it is cut short")
            image[start:stop] = np.frombuffer(data, np.uint8)
        return parquet.open_file(image, footer.metadata)

    def _read_footer(self, file: TokenFile) -> Footer:
        data = self._store.get(file.file, (file.file_size - file.footer_size, file.file_size))
        if zlib.crc32(data) != file.footer_crc:
            raise ValueError("it is cut short" if len(data) < file.footer_size else "its footer fails its checksum")
        return Footer(data)


def _coalesce(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= _MAX_GAP:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
