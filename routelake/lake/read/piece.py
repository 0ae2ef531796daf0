"""Rows of a token file that are wanted, and copying them from Arrow's columns to where they are wanted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.format.token_file import NULL_AS, TokenFile

_ROWS_WORTH_A_CALL = 1024  # for each column. Fewer are copied all columns at once, from a matrix.


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive rows of a file, and the arrays to fill with them."""

    request_id: str
    file: TokenFile
    row: int
    count: int
    columns: dict[str, NDArray[Any]]  # token_id, logprob or policy_version
    words: NDArray[np.int64] | None = None  # [count, word columns]; left undefined where routing is missing
    others: Sequence[tuple[int, str]] = ()  # the first row and the id of each further request that it holds

    def requests_in(self, rows: range) -> Iterator[str]:
        held = [(self.row, self.request_id), *self.others]
        stops = [*(row for row, _ in self.others), self.row + self.count]
        return (name for (row, name), stop in zip(held, stops, strict=True) if row < rows.stop and stop > rows.start)


def distribute(
    columns: dict[str, pa.ChunkedArray], rows: range, pieces: Iterable[Piece], word_columns: Sequence[str]
) -> None:
    """Copy these rows' share of each piece into that piece's arrays."""
    values = {name: _values(columns[name], null) for name, null in NULL_AS.items() if name in columns}
    words = [_raw(columns[name]) for name in word_columns if name in columns]
    matrix = None
    for piece in pieces:
        low, high = max(piece.row, rows.start), min(piece.row + piece.count, rows.stop)
        source, target = slice(low - rows.start, high - rows.start), slice(low - piece.row, high - piece.row)
        for name, array in piece.columns.items():
            array[target] = values[name][source]
        if piece.words is None:
            continue
        if high - low >= min(_ROWS_WORTH_A_CALL, len(rows) // 4):
            for column, word in zip(piece.words[target].T, words, strict=True):
                column[:] = word[source]
        else:
            if matrix is None:
                # Padded: with columns a power of two apart, the transposition thrashes the cache and takes 3x as long.
                matrix = np.stack(words, out=np.empty((len(words), len(rows) + 8), np.int64)[:, : len(rows)])
            piece.words[target] = matrix[:, source].T


def _values(column: pa.ChunkedArray, null: float) -> NDArray[Any]:
    return np.broadcast_to(null, len(column)) if column.null_count == len(column) else parquet.filled(column, null)


def _raw(column: pa.ChunkedArray) -> NDArray[np.int64]:
    chunk = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.frombuffer(chunk.buffers()[1], np.int64, len(chunk))
