"""Which children a round of compaction binds. A bound child has entries for what it inherits, and needs no parent."""

from collections.abc import Set

import pyarrow as pa

from routelake.lake.catalog.inheritance import Child, ids_of, inherit, is_inherited_by
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.read.snapshot import Snapshot


class Binding:
    """A child waits while its parent may still arrive or change, and one that is a conflict may yet be put right.

    Either is bound all the same, with what there is, if it or an entry that it needs is going. That goes by entries and
    not by request ids, which a restarted job uses again.
    """

    def __init__(self, snapshot: Snapshot, in_flux: Set[str], dropped: pa.Table, conflicts: Set[str]) -> None:
        state, live = snapshot.state, snapshot.inheritance
        past = inherit(state, of_kind(state.unsettled.superseded, Kind.SEGMENT))
        going = set(ids_of(dropped)) if live.children or past.children else set()

        def waits(child: Child, is_conflict: bool) -> bool:
            if child.id in going or child.bereft or not going.isdisjoint(child.needs):
                return False
            may_change = child.request_id in in_flux or not in_flux.isdisjoint(child.ancestors)
            # The commits that a partial round leaves may hold the parent's earlier turns.
            return child.short or is_conflict or may_change or state.partial

        waiting = [child for child in live.children if waits(child, child.request_id in conflicts)]
        waiting += [child for child in past.children if waits(child, False)]
        self.waiting = {child.request_id for child in waiting}
        self.unbound = {child.id for child in waiting}

        goes = is_inherited_by(past.references, going)
        self._superseded_references = past.references.filter(~goes)
        self.dropped_references = past.references.filter(goes)  # of superseded children that this round drops

    def applied_to(self, entries: pa.Table) -> pa.Table:
        """`entries` have all live children's references. They keep those of the bound, and gain the superseded."""
        entries = pa.concat_tables([entries, self._superseded_references])
        is_spent = among(entries, "kind", [Kind.INHERIT.value]) | is_inherited_by(entries, self.unbound)
        return entries.filter(~is_spent) if is_spent.any() else entries
