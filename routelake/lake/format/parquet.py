"""The Parquet settings that all our files share."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.errors import FormatError, RouteLakeError
from routelake.lake.format import checksum, file_memory

LABELS = pa.map_(pa.string(), pa.string())
TIME = pa.timestamp("us", "UTC")

_MAGIC = b"PAR1"
_OPTIONAL = {b"optional": b""}


def list_of(kind: pa.DataType) -> pa.DataType:
    """Named as Parquet reads it back, which spares a cast."""
    return pa.list_(pa.field("element", kind))


def with_optional(schema: pa.Schema, columns: Mapping[str, pa.DataType]) -> pa.Schema:
    """With more columns, which read as NULL from a file that lacks them. To lack any other column is damage."""
    return pa.schema([*schema, *(pa.field(name, kind, metadata=_OPTIONAL) for name, kind in columns.items())])


def encode(schema: pa.Schema, row_groups: Iterable[pa.Table], **options: Any) -> bytes:
    """With a checksum over the whole file, which `decode` verifies."""
    sink = pa.BufferOutputStream()
    _write(sink, schema, row_groups, options)
    return checksum.added(sink.getvalue().to_pybytes())


def encode_in_place(schema: pa.Schema, row_groups: Iterable[pa.Table], max_size: int, **options: Any) -> memoryview:
    """For token files, whose footer a commit vouches for. A growing buffer would be copied and faulted in twice."""
    buffer = file_memory.allocate(max_size)
    sink = pa.FixedSizeBufferWriter(buffer)
    _write(sink, schema, row_groups, options)
    return memoryview(buffer[: sink.tell()])


def _write(sink: pa.NativeFile, schema: pa.Schema, row_groups: Iterable[pa.Table], options: dict[str, Any]) -> None:
    settings = {"compression": "zstd", "compression_level": 1, "write_page_checksum": True, "store_schema": False}
    with pq.ParquetWriter(sink, schema, **settings, **options) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
            del row_group  # before the next is made


def open_file(data: Any, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(data), metadata=metadata, page_checksum_verification=True, pre_buffer=False)


def open_columns(data: Any, names: Collection[str]) -> tuple[pq.ParquetReader, list[int]]:
    """A reader, and its numbers for these columns. For a small file, `open_file` adds a third to the time."""
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(data), page_checksum_verification=True, pre_buffer=False)
    return reader, [number for number, path in enumerate(reader.column_paths) if path[0] in names]


def decode(data: bytes, schema: pa.Schema, location: str) -> pa.Table:
    """The columns of `schema` from a whole file. Others are ignored."""
    with damage_named(location):
        reader, columns = open_columns(checksum.checked(data, location), set(schema.names))
        return conform(reader.read_all(columns, use_threads=False), schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    table.validate()  # a damaged column may have lost rows
    if table.schema.equals(schema):
        return table
    absent = {field.name for field in schema if field.metadata == _OPTIONAL}.difference(table.column_names)
    columns = (_filler(field, len(table)) if field.name in absent else table[field.name] for field in schema)
    cast = [
        column if column.type == field.type else column.cast(field.type)
        for column, field in zip(columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(cast, schema=schema)


def _filler(field: pa.Field, size: int) -> pa.Array:
    """All that was written before there were attempts belongs to the first."""
    return pa.array(np.zeros(size, np.int32)) if field.name == "attempt" else pa.nulls(size, field.type)


def lacks_its_end(data: bytes) -> bool:
    """Whether this is only the beginning of a file, with zeros at most where the rest should be."""
    written = data.rstrip(b"\0")
    has_end = len(written) > len(_MAGIC) and (written.endswith(_MAGIC) or checksum.is_present(written))
    return _MAGIC.startswith(written[: len(_MAGIC)]) and not has_end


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
