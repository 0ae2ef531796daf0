"""Reading several parts of a checkpoint as one. Of each request, only the rows of the newest part that has it count."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from routelake.lake.format.checkpoint import PART_SCHEMA

NO_ROWS = pa.Table.from_arrays([pa.nulls(0, field.type) for field in PART_SCHEMA], schema=PART_SCHEMA)


def newest_only(parts: Sequence[Sequence[pa.Table]]) -> pa.Table:
    """From some tables of each part, the oldest part first."""
    sizes = [sum(map(len, tables)) for tables in parts]
    rows = pa.concat_tables([table for tables in parts for table in tables if len(table)] or [NO_ROWS])
    if np.count_nonzero(sizes) < 2:
        return rows
    request = np.asarray(rows["request_id"].combine_chunks().dictionary_encode().indices)
    part, newest = np.repeat(np.arange(len(parts)), sizes), np.zeros(len(rows), np.int64)
    np.maximum.at(newest, request, part)
    return rows if (counts := part == newest[request]).all() else rows.filter(counts)


def merged(parts: Sequence[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Each part yields whole requests in order. So do the tables that this yields, though each is not sorted within."""
    streams = [filter(len, part) for part in parts]
    fronts = [next(stream, NO_ROWS) for stream in streams]
    while any(map(len, fronts)):
        bound = min(front["request_id"][-1].as_py() for front in fronts if len(front))
        cuts = [rows_up_to(front, bound) for front in fronts]
        yield newest_only([[front.slice(0, cut)] for front, cut in zip(fronts, cuts, strict=True)])
        fronts = [
            front.slice(cut) if cut < len(front) else next(stream, NO_ROWS)
            for front, cut, stream in zip(fronts, cuts, streams, strict=True)
        ]


def rows_up_to(rows: pa.Table, request_id: str) -> int:
    """How many of these sorted rows are that request's, or an earlier one's."""
    return bisect_right(rows["request_id"], request_id, key=lambda text: text.as_py())
