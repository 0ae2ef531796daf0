"""The requests that wait for a follower, and the order in which they leave. Each change costs what it touches."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

Key = tuple[str, str]  # what the text names ("request", "episode" or "group"), and the text
Order = tuple[Any, ...]


class Arrival(NamedTuple):
    order: Order
    request_id: str
    rollout: Key  # its episode if those are kept together, or else itself
    group: Key  # its group if those are waited for, or else its rollout
    complete: bool
    annotated: bool
    version: int  # the oldest among its segments, or -1


class Backlog:
    """A rollout is ready when all its requests are complete and one is annotated. A unit is `size` ready rollouts."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._arrivals: dict[str, Arrival] = {}
        self._rollouts: dict[Key, dict[str, Arrival]] = defaultdict(dict)
        self._changed: set[Key] = set()  # rollouts that have not been judged since
        self._ready: dict[Key, Key] = {}  # each ready rollout's group
        self._groups: dict[Key, dict[Key, Order]] = defaultdict(dict)  # their ready rollouts
        self._due: dict[Key, Order] = {}  # of each full group: the place of the rollout that filled it
        self._queue: list[tuple[Order, Key]] = []  # a heap of `_due`, in which entries that differ from it are void

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrivals)

    def add(self, arrival: Arrival) -> None:
        self._arrivals[arrival.request_id] = self._rollouts[arrival.rollout][arrival.request_id] = arrival
        self._changed.add(arrival.rollout)

    def discard(self, request_id: str) -> None:
        if arrival := self._arrivals.pop(request_id, None):
            del self._rollouts[arrival.rollout][request_id]
            self._changed.add(arrival.rollout)

    def pop(self) -> list[Arrival]:
        """The requests of the next unit, if there is one."""
        self._judge()
        while self._queue:
            order, group = heapq.heappop(self._queue)
            if self._due.get(group) == order:
                del self._due[group]
                unit = [each for key in self._first(group) for each in sorted(self._rollouts[key].values())]
                for arrival in unit:
                    self.discard(arrival.request_id)
                return unit
        return []

    def left_out(self) -> tuple[int, int, int]:
        """The complete requests whose rollout lacks its annotations, has an open request, or is in a short group."""
        self._judge()
        unannotated = unfinished = 0
        for rollout in self._rollouts.values():
            complete = sum(arrival.complete for arrival in rollout.values())
            if not any(arrival.annotated for arrival in rollout.values()):
                unannotated += complete
            elif complete < len(rollout):
                unfinished += complete
        short = (key for group, keys in self._groups.items() for key in self._beyond_whole_units(group, len(keys)))
        return unannotated, unfinished, sum(len(self._rollouts[key]) for key in short)

    def _beyond_whole_units(self, group: Key, count: int) -> list[Key]:
        rollouts = self._groups[group]
        return sorted(rollouts, key=rollouts.__getitem__)[count - count % self._size :]

    def _first(self, group: Key) -> list[Key]:
        rollouts = self._groups[group]
        return heapq.nsmallest(self._size, rollouts, key=rollouts.__getitem__)

    def _judge(self) -> None:
        groups = set()
        for key in self._changed:
            if was := self._ready.pop(key, None):
                del self._groups[was][key]
                groups.add(was)
            members = self._rollouts[key].values()
            if all(each.complete for each in members) and any(each.annotated for each in members):
                last = max(members)
                self._ready[key], self._groups[last.group][key] = last.group, last.order
                groups.add(last.group)
            elif not members:
                del self._rollouts[key]
        self._changed.clear()
        for group in groups:
            rollouts = self._groups[group]
            if len(rollouts) < self._size:
                self._due.pop(group, None)
            elif (order := rollouts[self._first(group)[-1]]) != self._due.get(group):
                self._due[group] = order
                heapq.heappush(self._queue, (order, group))
            if not rollouts:
                del self._groups[group]
