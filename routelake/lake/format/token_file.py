"""A token file: a row per token, and each layer's packed ids in columns of their own."""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake.format import checksum, packing, parquet
from routelake.lake.format.packing import Words
from routelake.lake.format.segment import UNKNOWN, Segment
from routelake.lake.shape import ModelShape

# A read decodes whole row groups, so they are small; below this, files grow, as zstd finds fewer repeated prompts.
ROW_GROUP_TOKENS = 4096
_CUT_FROM = 4 * ROW_GROUP_TOKENS
_GATHERED_VALUES = 3 << 17  # at a time, about: each table that is made holds the GIL for half a millisecond
_CHUNK_OVERHEAD = 512  # bytes at most, for one column of one row group, in its pages' headers and in the footer
NULL_AS = {"token_id": UNKNOWN, "logprob": np.nan, "policy_version": UNKNOWN}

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
    def describe(cls, key: str, data: bytes | memoryview) -> "TokenFile":
        footer_size = len(data) - checksum.footer_start(data)
        return cls(key, len(data), footer_size, zlib.crc32(data[-footer_size:]))


@dataclass(frozen=True)
class Tokens:
    """Consecutive rows of a file, in memory."""

    token_id: NDArray[np.int32]
    logprob: NDArray[np.float32]
    policy_version: NDArray[np.int64]
    words: Words  # [word columns, rows]
    valid: NDArray[np.bool_]

    @classmethod
    def empty(cls, size: int, shape: ModelShape) -> "Tokens":
        words = np.empty((shape.num_moe_layers * packing.words_per_layer(shape), size), np.int64)
        per_token = np.empty(size, np.int32), np.empty(size, np.float32), np.empty(size, np.int64)
        return cls(*per_token, words, np.zeros(size, bool))

    def __getitem__(self, rows: slice) -> "Tokens":
        per_token = self.token_id[rows], self.logprob[rows], self.policy_version[rows]
        return Tokens(*per_token, self.words[:, rows], self.valid[rows])


@dataclass(frozen=True)
class Layout:
    """Which segments a file holds, in order."""

    request_ids: Sequence[str]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @property
    def first_rows(self) -> NDArray[np.int64]:
        """Of each segment, and then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.stops - self.starts)])


def schema(shape: ModelShape) -> pa.Schema:
    return pa.schema(_TOKEN_FIELDS + [(name, pa.int64()) for name in packing.word_columns(shape, shape.moe_layers)])


def encode(segments: Sequence[Segment], shape: ModelShape) -> tuple[memoryview, list[int]]:
    """The file, and the row at which each segment begins in it."""
    starts, stops = (
        np.array([(segment.info.start, segment.info.stop) for segment in segments], np.int64).reshape(-1, 2).T
    )
    layout = Layout([segment.info.request_id for segment in segments], starts, stops)
    firsts = layout.first_rows.tolist()

    def gather(begin: int, end: int) -> Tokens:
        tokens = Tokens.empty(firsts[end] - firsts[begin], shape)
        for segment, first in zip(segments[begin:end], firsts[begin:end], strict=True):
            rows = slice(first - firsts[begin], first - firsts[begin] + segment.info.num_rows)
            tokens.words[:, rows] = segment.rows.words
            tokens.valid[rows] = segment.rows.valid
        np.concatenate([segment.token_ids for segment in segments[begin:end]], out=tokens.token_id)
        np.concatenate([segment.logprobs for segment in segments[begin:end]], out=tokens.logprob)
        np.concatenate([segment.versions for segment in segments[begin:end]], out=tokens.policy_version)
        return tokens

    return encode_layout(layout, gather, shape), firsts[:-1]


def encode_layout(layout: Layout, gather: Callable[[int, int], Tokens], shape: ModelShape) -> memoryview:
    """`gather(begin, end)` gives the rows of that range of the layout's segments."""
    file_schema = schema(shape)
    return parquet.encode_in_place(
        file_schema,
        _row_groups(layout, gather, file_schema),
        _max_size(layout, len(file_schema)),
        use_dictionary=["request_id", "segment_row", "policy_version"],
        column_encoding={"position": "DELTA_BINARY_PACKED"},
        write_statistics=["request_id", "segment_row", "position"],
        write_batch_size=_CUT_FROM,  # a column at once, which is a tenth quicker than 1,024 values a time
    )


def _max_size(layout: Layout, num_columns: int) -> int:
    """More than the file can take, even if nothing in it compresses."""
    num_rows, ids = int(layout.first_rows[-1]), [len(name.encode()) for name in layout.request_ids]
    # A row group holds its ids once, and the lowest and highest again in its statistics, two or three times.
    headers = _CHUNK_OVERHEAD * num_columns + 12 * max(ids, default=0)
    values = num_rows * (8 * num_columns + num_columns // 4)  # with their levels, and what zstd adds at worst
    return values + 2 * sum(ids) + 32 * len(ids) + (num_rows // ROW_GROUP_TOKENS + 2) * headers


def decode(data: bytes | memoryview, shape: ModelShape, location: str) -> Tokens:
    """A whole file. Every column's checksums are verified."""
    file_schema = schema(shape).set(0, pa.field("request_id", pa.string(), nullable=False))
    with parquet.damage_named(location):
        file = parquet.open_file(checksum.checked(data, location))
        tokens, first = Tokens.empty(file.metadata.num_rows, shape), 0
        for number in range(file.num_row_groups):  # one by one, or all would be in memory twice
            table = parquet.conform(file.read_row_group(number, file_schema.names, use_threads=False), file_schema)
            _copy_rows(table, tokens[first : first + len(table)])
            first += len(table)
        if first != len(tokens.valid):
            raise ValueError("it has lost rows")
    return tokens


def _copy_rows(table: pa.Table, tokens: Tokens) -> None:
    words = table.columns[len(_TOKEN_FIELDS) :]
    for name, null in NULL_AS.items():
        getattr(tokens, name)[:] = parquet.filled(table[name], null)
    for index, column in enumerate(words):
        tokens.words[index] = parquet.filled(column, 0)
    tokens.valid[:] = words[0].is_valid().to_numpy()


def row_groups_for(num_rows: int) -> int:
    """Of a segment. Uncut rows are read a fifth quicker, but context parallelism reads very long requests in parts."""
    return 1 if num_rows < _CUT_FROM else num_rows // ROW_GROUP_TOKENS


def _row_groups(layout: Layout, gather: Callable[[int, int], Tokens], file_schema: pa.Schema) -> Iterator[pa.Table]:
    """Short segments share a row group and are never cut. A very long one spans several, of even size."""
    firsts = layout.first_rows.tolist()
    groups = _cuts(firsts, ROW_GROUP_TOKENS)
    for first, last in pairwise(_cuts([firsts[number] for number in groups], _GATHERED_VALUES // len(file_schema))):
        table = _table(layout, groups[first], groups[last], firsts, gather, file_schema)
        for begin, end in pairwise(groups[first : last + 1]):
            size = firsts[end] - firsts[begin]
            group = table.slice(firsts[begin] - firsts[groups[first]], size)
            ids = _request_ids(layout.request_ids[begin:end], firsts[begin : end + 1])
            group, parts = group.add_column(0, file_schema.field(0), ids), row_groups_for(size)
            for low, high in pairwise(size * part // parts for part in range(parts + 1)):
                yield group.slice(low, high - low)
        del table, group  # before the next are gathered


def _cuts(firsts: list[int], size: int) -> list[int]:
    """Indices into these rising row numbers, from the first to the last, that lie at least `size` rows apart."""
    cuts = [0]
    while cuts[-1] < len(firsts) - 1:
        cuts.append(min(bisect_left(firsts, firsts[cuts[-1]] + size, cuts[-1] + 1), len(firsts) - 1))
    return cuts


def _request_ids(names: Sequence[str], firsts: list[int]) -> pa.Array:
    """For one row group, since Parquet stores an array's whole dictionary in each."""
    ids: dict[str, int] = {}
    codes = np.array([ids.setdefault(name, len(ids)) for name in names], np.int32)
    return pa.DictionaryArray.from_arrays(codes.repeat(np.diff(firsts)), pa.array(list(ids), pa.string()), safe=False)


def _table(
    layout: Layout,
    begin: int,
    end: int,
    firsts: list[int],
    gather: Callable[[int, int], Tokens],
    file_schema: pa.Schema,
) -> pa.Table:
    """That range of the layout's segments, less their request ids."""
    rows, lengths = np.array(firsts[begin:end], np.int32), np.diff(firsts[begin : end + 1])
    shifts = (layout.starts[begin:end] - rows).astype(np.int32)
    tokens = gather(begin, end)
    columns = [
        rows.repeat(lengths),
        np.arange(firsts[begin], firsts[end], dtype=np.int32) + shifts.repeat(lengths),
        *_nullable([tokens.token_id], tokens.token_id != UNKNOWN),
        *_nullable([tokens.logprob], ~np.isnan(tokens.logprob)),
        *_nullable([tokens.policy_version], tokens.policy_version != UNKNOWN),
        *_nullable(list(tokens.words), tokens.valid),
    ]
    return pa.table(columns, schema=file_schema.remove(0))


def _nullable(columns: list[NDArray[Any]], present: NDArray[np.bool_]) -> list[pa.Array]:
    """Arrow's views of the columns, sharing one validity bitmap."""
    bitmap = pa.py_buffer(np.packbits(present, bitorder="little"))
    kind = pa.from_numpy_dtype(columns[0].dtype)
    return [pa.Array.from_buffers(kind, len(present), [bitmap, pa.py_buffer(column)]) for column in columns]
