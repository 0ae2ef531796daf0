"""Which entries count: those that no delete names, and that no rewind has superseded."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.lake.format import commit, parquet
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.timeline import Timeline

_REWOUND = [Kind.SEGMENT.value, Kind.ANNOTATION.value, Kind.METRIC.value]
_WORTH_A_CHUNK = 64  # entries. Shorter tables are quicker once joined, and longer ones are not worth the copy.


class Entries(NamedTuple):
    """Each entry is in one of the three."""

    live: pa.Table
    deleted: pa.Table  # of any attempt
    superseded: pa.Table  # segments, annotations and metrics that only the views of other attempts show


def sort_out(tables: list[pa.Table], timeline: Timeline) -> Entries:
    """A request's entries all carry its id, its deletes too. So all entries of some requests are enough."""
    entries = pa.concat_tables(tables) if tables else commit.EMPTY
    if len(entries) < _WORTH_A_CHUNK * len(tables):
        entries = entries.combine_chunks()
    deleted = superseded = commit.EMPTY
    if len(deletes := of_kind(entries, Kind.DELETE)):
        hit = pc.is_in(_ids(entries, commit.ID_COLUMNS), _ids(deletes, commit.TARGET_COLUMNS))
        entries, deleted = _split(entries, hit.to_numpy(zero_copy_only=False))
    if timeline != Timeline() and (hidden := _superseded(entries, timeline)).any():
        entries, superseded = _split(entries, hidden)
    return Entries(entries, deleted, superseded)


def _split(entries: pa.Table, chosen: NDArray[np.bool_]) -> tuple[pa.Table, pa.Table]:
    """The others, and the chosen. A filter would take a call for each column of each commit."""
    return entries.take(np.flatnonzero(~chosen)), entries.take(np.flatnonzero(chosen))


def _ids(entries: pa.Table, columns: list[str]) -> pa.Array:
    return pc.binary_join_element_wise(*(entries[name].cast(pa.string()) for name in columns), "/").combine_chunks()


def _superseded(entries: pa.Table, timeline: Timeline) -> NDArray[np.bool_]:
    attempts, steps = parquet.filled(entries["attempt"], 0), parquet.filled(entries["step"], -1)
    hidden = ~timeline.holds(attempts, steps) & among(entries, "kind", _REWOUND)
    earlier = among(entries, "kind", [Kind.ANNOTATION.value]) & (attempts < timeline.attempt)
    if not earlier.any():
        return hidden

    # An annotation has no step. It lasts while the request that its attempt knew is there, and has lost no segment.
    is_segment = among(entries, "kind", [Kind.SEGMENT.value])
    request_ids = entries["request_id"].combine_chunks().dictionary_encode(null_encoding="encode")
    request = np.asarray(request_ids.indices)
    first_attempt = np.full(len(request_ids.dictionary), timeline.attempt)
    np.minimum.at(first_attempt, request[is_segment & ~hidden], attempts[is_segment & ~hidden])
    lost = np.flatnonzero(is_segment & hidden)
    hidden |= earlier & (attempts < first_attempt[request])
    doubtful = np.flatnonzero(earlier & ~hidden & np.isin(request, request[lost]))
    for attempt in np.unique(attempts[doubtful]).tolist():
        known = lost[timeline.until(attempt).holds(attempts[lost], steps[lost])]
        rows = doubtful[attempts[doubtful] == attempt]
        hidden[rows] = np.isin(request[rows], request[known])
    return hidden
