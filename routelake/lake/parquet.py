"""The Parquet settings that all our files share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from routelake.lake.errors import FormatError, RouteLakeError

LABELS = pa.map_(pa.string(), pa.string())
TIME = pa.timestamp("us", "UTC")


def encode(schema: pa.Schema, row_groups: Iterable[pa.Table], **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    settings = {"compression": "zstd", "compression_level": 1, "write_page_checksum": True, "store_schema": False}
    with pq.ParquetWriter(sink, schema, **settings, **options) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
    return bytes(sink.getvalue())


def open_file(data: Any, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(data), metadata=metadata, page_checksum_verification=True, pre_buffer=False)


def decode(data: bytes, schema: pa.Schema, location: str) -> pa.Table:
    """The columns of `schema` from a whole file. Others are ignored."""
    with damage_named(location):
        table = open_file(data).read(schema.names, use_threads=False)
        return pa.table([_as_type(table[field.name], field.type) for field in schema], schema=schema)


def _as_type(column: pa.ChunkedArray, wanted: pa.DataType) -> pa.ChunkedArray:
    return column if column.type.equals(wanted, check_metadata=True) else column.cast(wanted)


@contextmanager
def damage_named(location: str) -> Iterator[None]:
    try:
        yield
    except RouteLakeError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise FormatError(f"{location} is damaged: {' '.join(str(error).split())}") from error
