"""The requests that one round of compaction holds in memory, and the ledger as its changes to them leave it."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import FormatError
from routelake.lake.catalog.merge import Flags, column
from routelake.lake.catalog.state import named_requests
from routelake.lake.format import commit, ledger
from routelake.lake.format.checkpoint import Part
from routelake.lake.format.commit import NO_REQUEST, Kind, among, of_kind
from routelake.lake.format.ledger import COHORT, Ledger, Mark, numbers
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError
from routelake.lake.threads import parallel_map

logger = logging.getLogger("routelake")

_KEPT_KINDS = [Kind.SEGMENT.value, Kind.ANNOTATION.value, Kind.INHERIT.value]


def texts(entries: pa.Table, name: str) -> set[str]:
    return set(entries[name].unique().drop_null().to_pylist())


class WorkingSet:
    """It begins with the requests that the commits name and the unsettled ones. In version 1 it has them all.

    `ledgers` has those of earlier rounds by key, and is brought up to date.
    """

    def __init__(self, snapshot: Snapshot, ledgers: dict[str, Ledger]) -> None:
        self._snapshot, state = snapshot, snapshot.state
        self._base = state.checkpoint if state.checkpoint and state.checkpoint.head.parts else None
        self.parts: list[Part] = self._base.head.parts if self._base else []
        self.ledger_was_lost = False
        self._stored = self._read_ledgers(ledgers)
        committed = pa.concat_tables([commit.EMPTY, *(item.entries for item in state.commits)])
        self.committed: pa.Table = of_kind(committed, Kind.SEGMENT)
        self.metrics: pa.Table = committed.filter(among(committed, "request_id", [NO_REQUEST]))

        self.ids = named_requests(state.commits).union(self._base.head.unsettled if self._base else ())
        self.before: pa.Table = self._stored_entries(self.ids)
        live, deleted, superseded = state.unsettled if self._base else state.everything
        held = pa.concat_tables([live, superseded])
        held = held.filter(among(held, "kind", _KEPT_KINDS) | self._is_early_delete(held))
        self._entries = held.filter(~among(held, "request_id", [NO_REQUEST]))
        if not self._base:
            self.ids |= texts(self._entries, "request_id")
        first_named = self.committed if self._base else of_kind(pa.concat_tables([held, deleted]), Kind.SEGMENT)
        self._notes = [Ledger.written(first_named)]
        self._change: Ledger | None = None
        self._total: Ledger | None = None
        self.mark(texts(deleted, "file"), Mark.STALE_ROWS)

    @property
    def entries(self) -> pa.Table:
        """All entries of these requests as the next checkpoint will have them, superseded ones too."""
        return self._entries

    @entries.setter
    def entries(self, entries: pa.Table) -> None:
        self._entries, self._change, self._total = entries, None, None

    def ledger(self, first_part: int = 0) -> Ledger:
        """With the changes so far: the run's, or else the sum of its parts from one on."""
        if self._change is None:
            before, now = (of_kind(entries, Kind.SEGMENT) for entries in (self.before, self.entries))
            self._change = Ledger.total([Ledger.of(now), Ledger.of(before, -1)])
        if first_part:
            return Ledger.total([*self._stored[first_part:], self._change, *self._notes])
        self._total = self._total or Ledger.total([*self._stored, self._change, *self._notes]).remaining()
        return self._total

    def mark(self, files: Collection[str], mark: Mark) -> None:
        if files:
            self.note(Ledger.marking(files, mark))

    def note(self, change: Ledger) -> None:
        self._notes.append(change)
        self._total = None

    def parts_with_files(self, files: Collection[str]) -> list[Part]:
        return self._parts_with(lambda each: each.files.filter(among(each.files, "file", files)))

    def parts_with_cohorts(self, cohorts: Collection[tuple[int, ...]]) -> list[Part]:
        steps = np.array(list(cohorts))[:, COHORT.index("step")]
        return self._parts_with(lambda each: each.cohorts.filter(np.isin(numbers(each.cohorts, "step"), steps)))

    def find(
        self, parts: Sequence[Part], matches: Callable[[pa.Table], Flags], after: str = "", at_most: float = np.inf
    ) -> tuple[pa.Table, str]:
        """All entries of the other requests that these parts have a matching entry of, from the id `after` on.

        Also gives the id to go on from, if it stopped at about `at_most` requests, and "" otherwise.
        """
        found: set[str] = set()
        for rows in self._base.scan(parts, after) if self._base and parts else ():
            found.update(set(rows["request_id"].filter(matches(rows)).to_pylist()) - self.ids)
            if len(found) >= at_most:
                return self._stored_entries(found), pc.max(rows["request_id"]).as_py()
        return self._stored_entries(found), ""

    def take(self, found: pa.Table) -> None:
        if len(found):
            self.ids |= texts(found, "request_id")
            self.before = pa.concat_tables([self.before, found])
            self.entries = pa.concat_tables([self.entries, found])

    def _stored_entries(self, request_ids: Collection[str]) -> pa.Table:
        return pa.concat_tables([commit.EMPTY, *(self._base.entries_of(request_ids) if self._base else ())])

    def _parts_with(self, rows_of: Callable[[Ledger], pa.Table]) -> list[Part]:
        ledgers = zip(self.parts, self._stored, strict=True)
        return [part for part, each in ledgers if self.ledger_was_lost or numbers(rows_of(each), "added").any()]

    def _is_early_delete(self, entries: pa.Table) -> Flags:
        """A delete whose target's commit this snapshot has not seen yet."""
        writers = entries["target_writer"].combine_chunks().dictionary_encode(null_encoding="encode")
        seen = [self._snapshot.state.cursor(writer).next_sequence for writer in writers.dictionary.to_pylist()]
        is_early = column(entries, "target_sequence") >= np.array(seen, np.int64)[np.asarray(writers.indices)]
        return np.asarray(is_early & among(entries, "kind", [Kind.DELETE.value]))

    def _read_ledgers(self, known: dict[str, Ledger]) -> list[Ledger]:
        store, keys = self._snapshot.store, [part.ledger for part in self.parts]
        for key in set(known).difference(keys):
            del known[key]
        try:
            new = [key for key in keys if key not in known]
            known.update(
                zip(new, parallel_map(lambda key: Ledger.decode(store.get(key), store.locate(key)), new), strict=True)
            )
            return [known[key] for key in keys]
        except (FormatError, MissingObjectError) as error:
            assert self._base
            recounted = _recount(self._base.scan(self.parts))
            logger.warning("a ledger is counted again from the checkpoint's entries: %s", error)
            self.ledger_was_lost = True
            return [recounted, *[ledger.EMPTY] * (len(keys) - 1)]


def _recount(stream: Iterable[pa.Table]) -> Ledger:
    """Which files have dead rows is not known any more, so all are taken to."""
    total = ledger.EMPTY
    for rows in stream:
        segments = of_kind(rows, Kind.SEGMENT)
        total = Ledger.total([total, Ledger.of(segments), Ledger.written(segments)])
    return Ledger.total([total, Ledger.marking(total.files["file"].to_pylist(), Mark.EXPIRED_ROWS)])
