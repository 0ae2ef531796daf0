"""Writing a token file: a row per token, and each layer's packed ids in columns of their own."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake import packing, parquet
from routelake.lake.segment import UNKNOWN, Segment
from routelake.lake.shape import ModelShape

# A read decodes whole row groups, so they are small; below this, files grow, as zstd finds fewer repeated prompts.
ROW_GROUP_TOKENS = 4096

_TOKEN_FIELDS = [
    pa.field("request_id", pa.dictionary(pa.int32(), pa.string()), nullable=False),
    pa.field("segment_row", pa.int32(), nullable=False),
    pa.field("position", pa.int32(), nullable=False),
    pa.field("token_id", pa.int32()),
    pa.field("logprob", pa.float32()),
    pa.field("policy_version", pa.int64()),
]


@dataclass(frozen=True)
class TokenFile:
    """Enough to fetch a file's footer with one request, and to trust it. The names are the commit file's columns."""

    file: str
    file_size: int
    footer_size: int
    footer_crc: int

    @classmethod
    def describe(cls, key: str, data: bytes) -> "TokenFile":
        footer_size = int.from_bytes(data[-8:-4], "little") + 8
        return cls(key, len(data), footer_size, zlib.crc32(data[-footer_size:]))


def schema(shape: ModelShape) -> pa.Schema:
    return pa.schema(_TOKEN_FIELDS + [(name, pa.int64()) for name in packing.word_columns(shape, shape.moe_layers)])


def encode(segments: Sequence[Segment], shape: ModelShape) -> tuple[bytes, list[int]]:
    """The file, and the row at which each segment begins in it."""
    firsts = np.cumsum([0] + [len(segment.token_ids) for segment in segments]).tolist()
    file_schema = schema(shape)
    data = parquet.encode(
        file_schema,
        _row_groups(segments, firsts, file_schema),
        use_dictionary=["request_id", "segment_row", "policy_version"],
        column_encoding={"position": "DELTA_BINARY_PACKED"},
        write_statistics=["request_id", "segment_row", "position"],
    )
    return data, firsts[:-1]


def _row_groups(segments: Sequence[Segment], firsts: list[int], file_schema: pa.Schema) -> Iterator[pa.Table]:
    """Short segments share a row group and are never cut. A long one spans several, of even size."""
    begin = 0
    for end in range(1, len(segments) + 1):
        size = firsts[end] - firsts[begin]
        if size >= ROW_GROUP_TOKENS or end == len(segments):
            table = _table(segments[begin:end], firsts[begin : end + 1], file_schema)
            parts = max(1, size // ROW_GROUP_TOKENS)
            for low, high in pairwise(size * part // parts for part in range(parts + 1)):
                yield table.slice(low, high - low)
            begin = end


def _table(segments: Sequence[Segment], firsts: list[int], file_schema: pa.Schema) -> pa.Table:
    size = firsts[-1] - firsts[0]
    words = np.empty((len(file_schema) - len(_TOKEN_FIELDS), size), np.int64)
    valid = np.zeros(size, bool)
    for segment, first in zip(segments, firsts, strict=False):
        rows = slice(first - firsts[0], first - firsts[0] + segment.info.num_rows)
        words[:, rows] = segment.rows.words
        valid[rows] = segment.rows.valid
    ids: dict[str, int] = {}
    codes = np.array([ids.setdefault(segment.info.request_id, len(ids)) for segment in segments], np.int32)
    lengths = np.diff(firsts)
    token_ids = np.concatenate([segment.token_ids for segment in segments])
    logprobs = np.concatenate([segment.logprobs for segment in segments])
    versions = np.concatenate([segment.versions for segment in segments])
    columns = [
        pa.DictionaryArray.from_arrays(np.repeat(codes, lengths), pa.array(list(ids), pa.string())),
        np.repeat(np.array(firsts[:-1], np.int32), lengths),
        np.concatenate([np.arange(segment.info.start, segment.info.stop, dtype=np.int32) for segment in segments]),
        *_nullable([token_ids], token_ids != UNKNOWN),
        *_nullable([logprobs], ~np.isnan(logprobs)),
        *_nullable([versions], versions != UNKNOWN),
        *_nullable(list(words), valid),
    ]
    return pa.table(columns, schema=file_schema)


def _nullable(columns: list[NDArray[Any]], present: NDArray[np.bool_]) -> list[pa.Array]:
    """Arrow's views of the columns, sharing one validity bitmap."""
    bitmap = pa.py_buffer(np.packbits(present, bitorder="little"))
    kind = pa.from_numpy_dtype(columns[0].dtype)
    return [pa.Array.from_buffers(kind, len(present), [bitmap, pa.py_buffer(column)]) for column in columns]
