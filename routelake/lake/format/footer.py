"""A Parquet file's footer: which bytes hold which rows and columns."""

from collections.abc import Iterable
from itertools import accumulate

import pyarrow.parquet as pq

from routelake.lake.format import parquet


class Footer:
    def __init__(self, data: bytes) -> None:
        self.metadata = metadata = parquet.open_file(data).metadata
        self.first_rows = [0, *accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]
        self.columns = {metadata.schema.column(n).path: n for n in range(metadata.num_columns)}

    def column_runs(self, columns: Iterable[str]) -> list[tuple[int, int]]:
        """The first and last number of each run of neighbouring columns."""
        numbers = {self.columns[name] for name in columns}
        firsts, lasts = (sorted(n for n in numbers if n + side not in numbers) for side in (-1, 1))
        return list(zip(firsts, lasts, strict=True))

    def byte_ranges(self, row_group: int, runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        group = self.metadata.row_group(row_group)
        ends = ((group.column(first), group.column(last)) for first, last in runs)
        return [(_start(first), _start(last) + last.total_compressed_size) for first, last in ends]


def _start(chunk: pq.ColumnChunkMetaData) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)
