"""Which children a round of compaction binds. A bound child has entries for what it inherits, and needs no parent."""

from collections.abc import Set

import pyarrow as pa

from routelake.lake.catalog.inheritance import inherit, is_uncounted
from routelake.lake.format.commit import ID_COLUMNS, Kind, among, of_kind
from routelake.lake.read.snapshot import Snapshot


class Binding:
    """A child waits while its parent may still arrive or change, and one that is a conflict may yet be put right.

    Either is bound all the same, with what there is, if it or a request that it draws on is going.
    """

    def __init__(self, snapshot: Snapshot, in_flux: Set[str], dropped: pa.Table, conflicts: Set[str]) -> None:
        live = snapshot.inheritance
        past = inherit(snapshot.state, of_kind(snapshot.state.unsettled.superseded, Kind.SEGMENT))
        going = set(dropped["request_id"].unique().to_pylist()) if live.ancestors or past.ancestors else set()
        free = {child for child in live.ancestors if child not in going}
        for each in (live, past):
            free -= each.bereft | {child for child, drawn_on in each.ancestors.items() if drawn_on & going}
        self.waiting = {
            child for child in free if child in live.short or child in in_flux or live.ancestors[child] & in_flux
        }
        if snapshot.state.partial:  # the commits that this round leaves may hold the parent's earlier turns
            self.waiting = free
        self.unbound = self.waiting | (free & conflicts)

        self._superseded_references = past.references
        self.dropped_references = past.references.slice(0, 0)  # of superseded children that this round drops
        if len(past.references):
            gone = set(zip(*dropped.select(ID_COLUMNS).to_pydict().values(), strict=True))
            goes = [each in gone for each in zip(*past.references.select(ID_COLUMNS).to_pydict().values(), strict=True)]
            self._superseded_references = past.references.filter([not each for each in goes])
            self.dropped_references = past.references.filter(goes)

    def applied_to(self, entries: pa.Table) -> pa.Table:
        """`entries` have all live children's references. They keep those of the bound, and gain the superseded."""
        entries = pa.concat_tables([entries, self._superseded_references])
        is_spent = among(entries, "kind", [Kind.INHERIT.value])
        is_spent |= is_uncounted(entries) & among(entries, "request_id", self.unbound)
        return entries.filter(~is_spent) if is_spent.any() else entries
