"""From lists of plans to batches, in one read of the layers and positions that this rank needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from routelake.errors import InputError
from routelake.lake.internal import Fetcher, Plan, check_positions, empty_snapshot, manifest_of, read_plans, store_of
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.train.data import collation
from routelake.train.data.batch import Batch
from routelake.train.data.collation import Collator

Item = Batch | list[Routing]


@dataclass(frozen=True)
class BatchReader:
    """It reads no catalog, unless a plan is outdated."""

    fetcher: Fetcher
    shape: ModelShape
    layers: tuple[int, ...]
    positions: slice
    collator: Collator | None

    @classmethod
    def of(cls, run: Run, layers: Iterable[int] | None, positions: Any, collator: Any) -> "BatchReader":
        if not isinstance(collator, Collator | None):
            raise InputError(f"collator must be a routelake.train.Collator or None, not {collator!r}")
        if not isinstance(positions, slice | None):
            raise InputError(f"positions must be a slice, not {positions!r}")
        empty = empty_snapshot(store_of(run), manifest_of(run))
        return cls(empty.fetcher, run.shape, empty.check_layers(layers), check_positions(positions, 1)[0], collator)

    def read(self, batches: Sequence[Sequence[Plan]]) -> Iterator[Item]:
        """Fetch now, and collate each batch when it is asked for.

        A read decodes whole row groups, which neighbours share, so many batches at once cost far less than one by one.
        """
        if self.collator is None:
            routings = iter(self._fetch([(plan, self.positions) for plans in batches for plan in plans]))
            return (list(islice(routings, len(plans))) for plans in batches)
        layouts, wanted = [], []
        for plans in batches:
            spans = [range(*self.positions.indices(plan.num_tokens)) for plan in plans]
            layout = self.collator._plan([len(span) for span in spans])
            layouts.append(layout)
            for cut in layout.cuts:  # with the next token, which is its last position's target
                first = spans[cut.request].start
                wanted.append((plans[cut.request], slice(first + cut.start, first + cut.stop + 1)))
            wanted += [(plans[request], slice(0, 0)) for request in _without_cuts(layout)]
        return self._collated(self.collator, layouts, self._fetch(wanted)[::-1])

    def _fetch(self, wanted: list[tuple[Plan, slice]]) -> list[Routing]:
        routings = []
        for result in read_plans(self.fetcher, wanted, self.layers):
            if not isinstance(result, Routing):
                raise result
            routings.append(result)
        return routings

    def _collated(self, collator: Collator, layouts: list[collation.Plan], stack: list[Routing]) -> Iterator[Item]:
        for layout in layouts:
            sources = [(stack.pop(), 0) for _ in layout.cuts]
            by_request = {cut.request: source for cut, (source, _) in zip(layout.cuts, sources, strict=True)}
            by_request |= {request: stack.pop() for request in _without_cuts(layout)}
            requests = [by_request[request] for request in range(len(layout.lengths))]
            yield collator._fill(layout, requests, sources, self.shape, self.layers)


def _without_cuts(layout: collation.Plan) -> list[int]:
    """Requests of which this rank holds no token. The batch still describes them."""
    return sorted(set(range(len(layout.lengths))) - {cut.request for cut in layout.cuts})
