"""From lists of request ids to batches, in one read of the layers and positions that this rank needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from routelake.errors import InputError
from routelake.lake.internal import Snapshot, check_positions
from routelake.lake.routing import Routing
from routelake.train.data.batch import Batch
from routelake.train.data.collation import Collator, Plan

Member = tuple[str, int]  # a request's id, and its number of tokens
Item = Batch | list[Routing]


@dataclass(frozen=True)
class BatchReader:
    layers: tuple[int, ...]
    positions: slice
    collator: Collator | None

    @classmethod
    def of(cls, snapshot: Snapshot, layers: Iterable[int] | None, positions: Any, collator: Any) -> "BatchReader":
        if not isinstance(collator, Collator | None):
            raise InputError(f"collator must be a routelake.train.Collator or None, not {collator!r}")
        if not isinstance(positions, slice | None):
            raise InputError(f"positions must be a slice, not {positions!r}")
        return cls(snapshot.check_layers(layers), check_positions(positions, 1)[0], collator)

    def read(self, snapshot: Snapshot, batches: Sequence[Sequence[Member]]) -> Iterator[Item]:
        """Fetch now, and collate each batch when it is asked for.

        A read decodes whole row groups, which neighbours share, so many batches at once cost far less than one by one.
        """
        if self.collator is None:
            ids = [request_id for members in batches for request_id, _ in members]
            routings = iter(snapshot.get_many(ids, self.layers, self.positions))
            return (list(islice(routings, len(members))) for members in batches)
        plans, wanted = [], []
        for members in batches:
            spans = [range(*self.positions.indices(tokens)) for _, tokens in members]
            plan = self.collator._plan([len(span) for span in spans])
            plans.append(plan)
            for cut in plan.cuts:  # with the next token, which is its last position's target
                first = spans[cut.request].start
                wanted.append((members[cut.request][0], slice(first + cut.start, first + cut.stop + 1)))
            wanted += [(members[request][0], slice(0, 0)) for request in _without_cuts(plan)]
        reads = snapshot.get_many([name for name, _ in wanted], self.layers, [part for _, part in wanted])
        return self._collated(self.collator, snapshot, plans, reads[::-1])

    def _collated(
        self, collator: Collator, snapshot: Snapshot, plans: list[Plan], stack: list[Routing]
    ) -> Iterator[Item]:
        for plan in plans:
            sources = [(stack.pop(), 0) for _ in plan.cuts]
            by_request = {cut.request: source for cut, (source, _) in zip(plan.cuts, sources, strict=True)}
            by_request |= {request: stack.pop() for request in _without_cuts(plan)}
            requests = [by_request[request] for request in range(len(plan.lengths))]
            yield collator._fill(plan, requests, sources, snapshot.manifest.shape, self.layers)


def _without_cuts(plan: Plan) -> list[int]:
    """Requests of which this rank holds no token. The batch still describes them."""
    return sorted(set(range(len(plan.lengths))) - {cut.request for cut in plan.cuts})
