"""The Parquet settings that all our files share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.errors import FormatError, RouteLakeError
from routelake.lake.format import checksum

LABELS = pa.map_(pa.string(), pa.string())
TIME = pa.timestamp("us", "UTC")


def list_of(kind: pa.DataType) -> pa.DataType:
    """Named as Parquet reads it back, which spares a cast."""
    return pa.list_(pa.field("element", kind))


def encode(schema: pa.Schema, row_groups: Iterable[pa.Table], **options: Any) -> bytes:
    """With a checksum over the whole file, which `decode` verifies."""
    return checksum.added(bytes(encode_in_place(schema, row_groups, **options)))


def encode_in_place(schema: pa.Schema, row_groups: Iterable[pa.Table], **options: Any) -> memoryview:
    """For token files: a commit vouches for their footer, and a copy would hold the GIL for milliseconds."""
    sink = pa.BufferOutputStream()
    settings = {"compression": "zstd", "compression_level": 1, "write_page_checksum": True, "store_schema": False}
    with pq.ParquetWriter(sink, schema, **settings, **options) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
    return memoryview(sink.getvalue())


def open_file(data: Any, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(data), metadata=metadata, page_checksum_verification=True, pre_buffer=False)


def decode(data: bytes, schema: pa.Schema, location: str) -> pa.Table:
    """The columns of `schema` from a whole file. Others are ignored."""
    with damage_named(location):
        return conform(open_file(checksum.checked(data, location)).read(schema.names, use_threads=False), schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    table.validate()  # a damaged column may have lost rows
    if table.schema.equals(schema):
        return table
    columns = (table[field.name] for field in schema)
    cast = [
        column if column.type == field.type else column.cast(field.type)
        for column, field in zip(columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(cast, schema=schema)


def filled(values: pa.ChunkedArray, null: float) -> NDArray[Any]:
    return np.asarray((values.fill_null(null) if values.null_count else values).to_numpy())


@contextmanager
def damage_named(location: str) -> Iterator[None]:
    try:
        yield
    except RouteLakeError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise FormatError(f"{location} is damaged: {' '.join(str(error).split())}") from error
