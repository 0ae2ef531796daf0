"""The rows of a Parquet data set, with the values that the same data would have in JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from routelake.errors import InputError
from routelake.rollouts.rows import Row, column_name


def shards(folder: Path) -> list[Path]:
    """Names that begin with a dot or an underscore are a tool's own files, as Arrow and Spark have it."""
    found = sorted(
        path
        for path in folder.rglob("*.parquet")
        if not path.is_dir() and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )
    if not found:
        raise InputError(f"{folder} is a folder with no .parquet file in it")
    return found


def parquet_rows(file: BinaryIO, columns: Sequence[str]) -> Iterator[Row]:
    """Columns that hold bytes, such as images, are not read. Nor is the index that pandas adds."""
    number = 0
    try:
        parquet = pq.ParquetFile(file)
        types = {column_name(field.name): field.type for field in parquet.schema_arrow}
        prompt = next((name for name in columns if name in types), None)
        if prompt is not None and _holds_bytes(types[prompt]):
            raise InputError(f"{prompt!r} holds bytes, and only text can be sampled from")
        names = [
            field.name
            for field in parquet.schema_arrow
            if not _holds_bytes(field.type) and not field.name.startswith("__index_level_")
        ]
        for batch in parquet.iter_batches(batch_size=1024, columns=names):
            for values in zip(*batch.columns, strict=True):
                number += 1
                yield Row(f"row {number}", list(zip(batch.schema.names, map(_plain, values), strict=True)))
    except (pa.ArrowException, OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot be read as Parquet: {str(error).strip()}") from None


def _holds_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or any(
        _holds_bytes(kind.field(number).type) for number in range(kind.num_fields)
    )


def _plain(value: pa.Scalar) -> Any:
    if not value.is_valid:
        return None
    if isinstance(value, pa.StructScalar):
        # Every message of a column has the fields of all, and chat templates ask whether "tool_calls" is there.
        return {name: _plain(field) for name, field in value.items() if field.is_valid or name == "content"}
    if isinstance(value, pa.MapScalar):
        return {_plain(pair[0]): _plain(pair[1]) for pair in value.values}
    if isinstance(value, pa.ListScalar):
        return [_plain(item) for item in value.values]
    if isinstance(value.type, pa.JsonType):
        return json.loads(value.as_py())
    if isinstance(value, pa.TimestampScalar):
        return value.cast(pa.string()).as_py()  # a datetime has no nanoseconds
    plain = value.as_py()
    return plain if isinstance(plain, str | int | float) else str(plain)
