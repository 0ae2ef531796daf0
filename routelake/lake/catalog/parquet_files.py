"""Reading the Parquet files that the catalog lists, whole or by byte range. Their entries vouch for their footers."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.format import parquet
from routelake.lake.format.footer import Footer
from routelake.lake.format.token_file import TokenFile
from routelake.lake.store import Store
from routelake.lake.threads import make_forks_wait_for_arrow, parallel_map

_MAX_GAP = 16 << 10  # unwanted bytes worth fetching to save a request
_CACHED_FOOTERS = 256
_RANGES_AT_ONCE = 4  # of one file: a few layers are a range in each row group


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
            image = self.image(file, footer.byte_ranges(number, footer.column_runs(footer.columns)))
            reader = parquet.open_file(image, footer.metadata)
            return parquet.conform(reader.read_row_group(number, schema.names, use_threads=False), schema)

    def image(self, file: TokenFile, spans: Iterable[tuple[int, int]]) -> pa.Buffer:
        """What a reader can take for the file. It must keep to these ranges, as it does if its footer names them."""
        joined = _coalesce(spans)
        parts = parallel_map(lambda span: pa.py_buffer(self._range(file, *span)), joined, _RANGES_AT_ONCE)
        if len(joined) == 1 and parts[0].address > joined[0][0]:  # then nothing has to be copied
            return pa.foreign_buffer(parts[0].address - joined[0][0], joined[0][1], parts[0])
        image = np.empty(joined[-1][1], np.uint8)  # the rest is never touched, and takes no memory
        for (start, stop), part in zip(joined, parts, strict=True):
            image[start:stop] = np.frombuffer(part, np.uint8)
        return pa.py_buffer(image)

    def image_and_footer(self, file: TokenFile) -> tuple[pa.Buffer, Footer]:
        """All of the file, with one call."""
        data = self._range(file, 0, file.file_size)
        return pa.py_buffer(data), _checked_footer(file, data[-file.footer_size :])

    def _read_footer(self, file: TokenFile) -> Footer:
        return _checked_footer(file, self._range(file, file.file_size - file.footer_size, file.file_size))

    def _range(self, file: TokenFile, start: int, stop: int) -> bytes:
        if len(data := self._store.get(file.file, (start, stop))) != stop - start:
            raise ValueError("it is cut short")
        return data


def _checked_footer(file: TokenFile, data: bytes) -> Footer:
    if zlib.crc32(data) != file.footer_crc:
        raise ValueError("its footer fails its checksum")
    return Footer(data)


def _coalesce(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= _MAX_GAP:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
