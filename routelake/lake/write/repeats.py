"""Which rows of a batch need not be stored: resent turns are cut, and known prefixes become references.

A batch keeps its whole segments until it has landed, and the spool holds them whole. So a layout is a proposal. One
that is made ahead may lean on batches that are on their way, and is made anew if they have not landed by its turn.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from routelake.lake.format.commit import Kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.segment import Segment
from routelake.lake.store import Store
from routelake.lake.write.resent_turns import MIN_ROWS, History, Removals, ResentTurns
from routelake.lake.write.shared_prefixes import Reference, SharedPrefixes, Stored, Stretch

Entry = Mapping[str, Any]
Place = tuple[Entry, int]  # a token file's columns, and the row in it


@dataclass(eq=False)
class BatchLayout:
    stored: list[Segment] = field(default_factory=list)  # what is left of each segment, for the token files
    counted: list[Segment] = field(default_factory=list)  # for the rollup: shared rows too, but not those that are cut
    references: dict[Segment, list[Reference]] = field(default_factory=dict)  # that go before a stored segment
    stretches: dict[Segment, Stretch] = field(default_factory=dict)  # by which a stored segment is remembered
    remembered: Stored = field(default_factory=Stored)
    histories: list[History] = field(default_factory=list)  # with this batch's turns
    extended: list[History] = field(default_factory=list)  # those of earlier batches that they go on from
    leaned_on: list[History] = field(default_factory=list)  # those begun in earlier batches, for which rows were cut
    held_from: int | None = None

    @property
    def signature(self) -> list[Any]:
        """Layouts of one batch that agree in this have the same files."""
        return [segment.info for segment in self.stored] + [segment.info.start for segment in self.counted]

    @property
    def sources(self) -> list[Stored]:
        """The other batches that it refers to."""
        found = {reference.stretch.batch: None for references in self.references.values() for reference in references}
        return [batch for batch in found if batch is not self.remembered]

    def without_rows(self) -> "BatchLayout":
        """What is needed to land it."""
        return replace(self, stored=[], counted=[], references={}, stretches={})


def may_be_cut(entry: Entry) -> bool:
    """All that can be told of a commit that another writer has prepared."""
    return bool((entry["start"] or 0) >= MIN_ROWS)


class Repeats:
    """For one committer. Only `lay_out` may be called from a second thread, and `lock` orders those calls."""

    def __init__(self, store: Store, manifest: Manifest, max_bytes: int) -> None:
        self.lock = threading.RLock()
        for_prefixes = max_bytes * 3 // 4 if manifest.share_prefixes else 0
        self._turns = ResentTurns(max_bytes - for_prefixes)
        self._prefixes = SharedPrefixes(manifest.shape, for_prefixes)
        self._removals = Removals(store, manifest.keys)

    def lay_out(self, manifest: Manifest, segments: list[Segment], ahead: bool) -> BatchLayout:
        """Unless it is made `ahead`, it leans only on what has landed."""
        if manifest.format_version == 1:
            return BatchLayout(segments, segments)
        layout, batch = BatchLayout(), object()
        with self.lock:
            if not ahead:
                self._turns.forget_pending()
                self._prefixes.forget_pending()
            for whole in segments:
                segment, earlier, history = self._turns.cut(whole, batch, self._removals.known_deletes)
                layout.histories += [history] if history else []
                layout.extended += [earlier] if earlier and earlier.batches[1] is not batch else []
                if earlier and segment is not whole and earlier.batches[0] is not batch:
                    layout.leaned_on.append(earlier)
                if manifest.share_prefixes:
                    self._share(segment, layout)
                else:
                    layout.stored.append(segment)
                    layout.counted.append(segment)
        return layout

    def is_sound(self, layout: BatchLayout) -> bool:
        """Whether all that it leans on has landed and is still there. If not, one that is made now leans on less."""
        if not all(history.landed for history in layout.extended):
            return False
        gone = self._removals.gone(layout.leaned_on) if layout.leaned_on else []
        with self.lock:
            for history in gone:
                self._turns.forget(history.request_id)
            return not gone and all(batch.sequence is not None for batch in layout.sources)

    def entries(
        self, layout: BatchLayout, places: Mapping[Segment, Place], common: Entry, sequence: int
    ) -> list[Entry]:
        """The entries of the batch's segments, each with the columns in `common`, and the writer's hold."""
        for segment, stretch in layout.stretches.items():
            stretch.file, stretch.segment_row = places[segment]
        entries: list[Entry] = []
        for segment in layout.stored:
            for beginning, stretch, hides_logprobs in layout.references.get(segment, ()):
                place = {**stretch.file, "segment_row": stretch.segment_row, "hides_logprobs": hides_logprobs or None}
                entries.append({**vars(beginning.info), **common, **place, "whole_stop": segment.info.stop})
            file, row = places[segment]
            entries.append({**vars(segment.info), **common, **file, "segment_row": row})
        steps = ((segment.info.attempt or 0, segment.info.step or 0) for segment in layout.stored)
        with self.lock:
            self._prefixes.note_use([layout.remembered, *layout.sources], max(steps, default=(0, -1)))
            layout.held_from = self._prefixes.held_from(layout.remembered, sequence)
        if layout.held_from is not None:
            entries.append({"kind": Kind.HOLD, "target_sequence": layout.held_from})
        return entries

    def land(self, layout: BatchLayout, sequence: int) -> None:
        with self.lock:
            self._turns.land(layout.histories)
            self._prefixes.land(layout.remembered, sequence, layout.held_from)

    def release(self) -> None:
        """For a new writer id, which holds nothing."""
        with self.lock:
            self._prefixes.release()

    def _share(self, segment: Segment, layout: BatchLayout) -> None:
        references, rest, stretch = self._prefixes.split(segment, layout.remembered)
        layout.stored.append(rest)
        layout.counted += [segment] if segment.rows.counts else [*(reference.segment for reference in references), rest]
        if references:
            layout.references[rest] = references
        if stretch:
            layout.stretches[rest] = stretch
