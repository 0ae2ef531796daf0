"""Segments as they were appended, where sharing has split them into references and a rest."""

import numpy as np
import pyarrow as pa

from routelake.lake.catalog.merge import Ints, column, ranges
from routelake.lake.format.commit import with_column
from routelake.lake.format.versions import RANGES


def by_append(segments: pa.Table) -> tuple[pa.Table, Ints]:
    """Entries in order of precedence, less the inherited. Also where each append's begin, and then their number."""
    own = segments.filter(segments["inherited"].is_null())
    return own, np.concatenate([[0], np.flatnonzero(column(own, "whole_stop") < 0) + 1])


def whole_segments(segments: pa.Table) -> pa.Table:
    """A row for each append, from entries in order of precedence. Its file is the one with the segment's own rows."""
    if segments["whole_stop"].null_count == len(segments):
        return segments
    own, bounds = by_append(segments)
    whole, firsts = own.take(bounds[1:] - 1), own.select(["start", "prefix_crc"]).take(bounds[:-1])
    num_rows = column(whole, "num_rows") + column(whole, "start") - column(firsts, "start")
    owner, *ends = ranges(own, "missing", np.zeros(len(own), np.int64))
    holes = pa.StructArray.from_arrays([pa.array(end, pa.int32()) for end in ends], ["start", "stop"])
    missing = pa.ListArray.from_arrays(np.searchsorted(owner, bounds).astype(np.int32), holes, RANGES)
    columns = {"start": firsts["start"], "prefix_crc": firsts["prefix_crc"], "num_rows": pa.array(num_rows)}
    for name, values in (columns | {"missing": missing}).items():
        whole = with_column(whole, name, values)
    return whole
