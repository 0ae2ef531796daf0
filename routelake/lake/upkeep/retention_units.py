"""What retention keeps or drops as a whole: an id's live entries, or its superseded ones of one attempt."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.liveness import sort_out
from routelake.lake.catalog.merge import Flags, Ints, merge
from routelake.lake.catalog.request_table import summarize
from routelake.lake.format import commit
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.ledger import numbers
from routelake.lake.format.timeline import Timeline

_LIMIT = 2**62


class RetentionUnits:
    """Made from all entries of some requests. The public arrays have a value for each unit."""

    def __init__(self, entries: pa.Table, timeline: Timeline) -> None:
        ids = entries["request_id"].combine_chunks().dictionary_encode()
        self._ids, self._request = ids.dictionary, np.asarray(ids.indices, np.int64)
        self._attempt = np.maximum(numbers(entries, "attempt"), 0)
        self._is_segment, self._is_delete = (
            among(entries, "kind", [kind.value]) for kind in (Kind.SEGMENT, Kind.DELETE)
        )
        self._is_live = np.zeros(len(entries), bool)
        numbered = entries.append_column("row", pa.array(np.arange(len(entries))))
        self._is_live[numbers(sort_out([numbered], timeline).live, "row")] = True
        places = self._request << 32 | np.where(self._is_live, 0, self._attempt + 1)
        codes, self._unit = np.unique(places, return_inverse=True)
        self._units_request, self.live = codes >> 32, codes & 0xFFFFFFFF == 0

        rows, stops = np.flatnonzero(self._is_segment), numbers(entries, "stop")
        rows = rows[np.lexsort((numbers(entries, "final")[rows], stops[rows]))]
        last = np.full(len(codes), -1)
        last[self._unit[rows]] = rows
        times = numbers(entries, "captured_at")
        self.have_segments = last >= 0
        self.attempt, self.step = self._attempt[last], numbers(entries, "step")[last]
        self.first_at, self.last_at = (
            self._over_segments(np.minimum, times, _LIMIT),
            self._over_segments(np.maximum, times, -_LIMIT),
        )
        self.rows = self._over_segments(np.add, stops - numbers(entries, "start"), 0)

        requests = summarize(merge(of_kind(entries.filter(self._is_live), Kind.SEGMENT)), commit.EMPTY)
        theirs = np.searchsorted(
            codes, np.asarray(pc.index_in(requests["request_id"], self._ids).to_numpy(), np.int64) << 32
        )
        self.complete = np.zeros(len(codes), bool)
        self.complete[theirs], self.step[theirs] = numbers(requests, "complete") > 0, numbers(requests, "step")

    def among(self, request_ids: Collection[str]) -> Flags:
        return np.asarray(among(pa.table({"id": self._ids}), "id", request_ids)[self._units_request])

    def dropping(self, due: Flags) -> tuple[Flags, pa.Array]:
        """The entries that go with these units, and the ids that the current timeline loses.

        A live request stays for as long as an abandoned attempt's request goes on from it.
        """
        request, superseded = self._request, ~self._is_live
        staying, going = (self._highest_attempts(superseded & chosen[self._unit]) for chosen in (~due, due))
        due = due & (
            ~self.live | (self._over_segments(np.minimum, self._attempt, _LIMIT) > staying[self._units_request])
        )
        # A superseded annotation would count again without the segments that show it to be superseded.
        goes = due[self._unit] | (superseded & ~self._is_segment & (self._attempt <= going[request]))
        keeps, loses = (
            np.bincount(request[each], minlength=len(self._ids)) > 0 for each in (self._is_segment & ~goes, goes)
        )
        goes |= superseded & (loses & ~keeps)[request]
        goes &= ~self._is_delete  # its target has yet to arrive
        return goes, self._ids.take(self._units_request[due & self.live])

    def _over_segments(self, reduce: np.ufunc, values: Ints, initial: int) -> Ints:
        results = np.full(len(self.live), initial)
        reduce.at(results, self._unit[self._is_segment], values[self._is_segment])
        return results

    def _highest_attempts(self, chosen: Flags) -> Ints:
        """By id, among the chosen entries that are segments."""
        highest = np.full(len(self._ids), -1)
        np.maximum.at(highest, self._request[chosen & self._is_segment], self._attempt[chosen & self._is_segment])
        return highest
