"""A follower's view of a run: the requests and groups that are ready, and not yet handed out."""

import logging
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import InputError
from routelake.lake.format.commit import among
from routelake.lake.internal import Mark, PackedPlans, Plan, Snapshot, is_another, snapshot_of, split_plans
from routelake.lake.run import Run
from routelake.train.data.backlog import Arrival, Backlog
from routelake.train.data.changes import changes_since
from routelake.train.data.outages import patience
from routelake.train.data.selection import ORDER, Selection, conflicts_among, each_plan

logger = logging.getLogger("routelake.train")

_SIGNS = ("segments", "complete", "captured_at")

Ending = Literal["finished", "timeout"]


@dataclass(frozen=True)
class Wanted:
    selection: Selection
    annotations: frozenset[str]
    group_size: int | None
    keep_episodes: bool
    share: tuple[int, int]  # (rank, size) among ranks that do not go in step
    timeout: float


@dataclass
class Round:
    shares: list[PackedPlans] = field(default_factory=list)  # a batch for each rank, or none yet
    handed: dict[str, Mark] = field(default_factory=dict)  # the requests of those batches
    stale: dict[str, Mark] = field(default_factory=dict)
    conflicts: dict[str, Mark] = field(default_factory=dict)
    forgotten: list[str] = field(default_factory=list)  # these were done, and are gone or have been replaced
    ending: Ending | None = None  # set once nothing more will arrive


class ReadyRequests:
    """The caller brings `done` up to date with each round, before it takes the next."""

    def __init__(self, run: Run, wanted: Wanted, done: Mapping[str, Mark | None]) -> None:
        self._run, self._wanted, self._done = run, wanted, done
        self._snapshot: Snapshot | None = None  # of the last look
        self._backlog = Backlog(wanted.group_size or 1)
        self._segments: dict[str, tuple[int, ...]] = {}  # of each request in the backlog: what changes with them
        self._conflicts: set[str] = set()
        self._open_branches: set[str] = set()  # a checkpoint may hide the parent's commit that completes one
        self._ending: Ending | None = None
        # Writers cannot commit during an outage, so that time does not count as a run gone quiet.
        self.patiently = patience(wanted.timeout, self.restart_clock)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._wanted.timeout

    def take(self, batch_size: int, num_ranks: int, min_version: int) -> Round:
        """`batch_size` units for each rank, or none yet; at the end, what is left."""
        forgotten = [] if self._ending else self.patiently(self._look)
        units: list[list[Arrival]] = []
        stale: list[Arrival] = []
        conflicts: list[Arrival] = []
        while len(units) < batch_size * num_ranks and (unit := self._backlog.pop()):
            ids = [arrival.request_id for arrival in unit]
            if broken := self._conflicts.intersection(ids):
                logger.warning("run %r: skipping %s: the segments of %r disagree", self._run.name, ids, min(broken))
                conflicts += unit
            elif any(0 <= arrival.version < min_version for arrival in unit):
                stale += unit
            else:
                units.append(unit)
        if len(units) < batch_size * num_ranks and not self._ending:
            if time.monotonic() < self._deadline:
                while units:
                    for arrival in units.pop():
                        self._backlog.add(arrival)
            else:
                logger.warning("run %r: no request arrived for %g s", self._run.name, self._wanted.timeout)
                self._end("timeout")
        handed = [arrival for unit in units for arrival in unit]
        plans = self._leaving([arrival.request_id for arrival in handed + stale + conflicts])
        marks = (
            {each.request_id: Mark.of(plans[each.request_id]) for each in arrivals if each.request_id in plans}
            for arrivals in (handed, stale, conflicts)
        )
        located = [[plans[each.request_id] for each in unit if each.request_id in plans] for unit in units]
        shares = _shares([unit for unit in located if unit], num_ranks) if units else []
        return Round(shares, next(marks), next(marks), next(marks), forgotten, self._ending)

    def _leaving(self, request_ids: list[str]) -> dict[str, Plan]:
        for request_id in request_ids:
            self._forget(request_id)
        if (snapshot := self._snapshot) is None:
            return {}
        return self.patiently(lambda: {plan.request_id: plan for plan in each_plan(snapshot, request_ids)})

    def _forget(self, request_id: str) -> None:
        self._backlog.discard(request_id)
        self._segments.pop(request_id, None)
        self._conflicts.discard(request_id)

    def _look(self) -> list[str]:
        """Returns the requests that no longer count as done."""
        snapshot = snapshot_of(self._run)
        if self._snapshot and snapshot.state is self._snapshot.state:
            return []
        forgotten = snapshot.surviving_gc(self._catch_up)
        if self._snapshot and self._snapshot.state.finished:
            self._end("finished")
        return forgotten

    def _catch_up(self, snapshot: Snapshot) -> list[str]:
        """It costs what is new, not the run or the backlog. All reads come first, so one that fails changes nothing."""
        wanted = self._wanted
        changed, present, checkpointed = changes_since(self._snapshot, snapshot)
        if changed is not None and checkpointed:
            changed |= self._open_branches
        merged, found = (snapshot.merged, snapshot.requests) if changed is None else snapshot.lookup(changed)
        requests = wanted.selection.apply(snapshot, merged, found, open_too=wanted.keep_episodes)
        seen = [request_id for request_id in requests["request_id"].to_pylist() if request_id in self._done]
        forgotten = [
            plan.request_id for plan in each_plan(snapshot, seen) if is_another(plan, self._done[plan.request_id])
        ]
        requests = requests.filter(~among(requests, "request_id", set(seen).difference(forgotten)))
        arrivals = self._arrivals(requests)
        segments = list(zip(*(requests[name].cast(pa.int64()).to_pylist() for name in _SIGNS), strict=True))
        rank, num_ranks = wanted.share
        own = [row for row, each in enumerate(arrivals) if zlib.crc32(each.group[1].encode()) % num_ranks == rank]
        grown = {row for row, each in enumerate(arrivals) if self._segments.get(each.request_id) != segments[row]}
        compared = own if changed is None else [row for row in own if row in grown]
        conflicts = conflicts_among(snapshot, requests.take(pa.array(compared, pa.int64())))

        conflicts |= self._conflicts.intersection(arrivals[row].request_id for row in set(own).difference(compared))
        if present is None:
            done = [request_id for request_id in changed or () if request_id in self._done]
            forgotten += _absent(done, found["request_id"].combine_chunks())
        else:
            forgotten += _absent(list(self._done), present)
        gone = _absent(list(self._backlog), present) if present is not None else []
        for request_id in list(self._backlog) if changed is None else [*changed, *gone]:
            self._forget(request_id)
        for row in own:
            self._backlog.add(arrivals[row])
            self._segments[arrivals[row].request_id] = segments[row]
        self._conflicts |= conflicts
        if grown:  # also in another rank's share: the run is alive
            self.restart_clock()
        is_open_branch = pc.and_not(found["parent"].is_valid(), found["complete"])
        self._open_branches -= self._open_branches if changed is None else changed
        self._open_branches.update(found["request_id"].filter(is_open_branch).to_pylist())
        self._snapshot = snapshot
        return forgotten

    def _arrivals(self, requests: pa.Table) -> list[Arrival]:
        wanted, arrivals = self._wanted, []
        places = zip(*(_sortable(requests[name]) for name in ORDER), strict=True)
        names = ["request_id", "group_id", "episode", "complete", "annotations", "oldest_version"]
        for order, request_id, group, episode, complete, annotations, version in zip(
            places, *requests.select(names).to_pydict().values(), strict=True
        ):
            annotated = wanted.annotations <= dict(annotations).keys()
            rollout = ("episode", episode) if wanted.keep_episodes and episode is not None else ("request", request_id)
            if wanted.group_size and group is None and complete and (annotated or wanted.keep_episodes):
                raise InputError(
                    f"request {request_id!r} has no group, so group_size={wanted.group_size} would never yield it; "
                    'leave such requests out with where="group_id IS NOT NULL"'
                )
            key = ("group", group) if wanted.group_size and group is not None else rollout
            arrivals.append(Arrival(order, request_id, rollout, key, complete, annotated, version))
        return arrivals

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        reasons = (
            f"which never got all of the annotations {sorted(self._wanted.annotations)}",
            "in episodes with a request that never became complete",
            f"in groups that never reached {self._wanted.group_size}",
        )
        for count, reason in zip(self._backlog.left_out(), reasons, strict=True):
            if count:
                logger.warning("run %r: %d requests are left out, %s", self._run.name, count, reason)


def _shares(units: list[list[Plan]], num_ranks: int) -> list[PackedPlans]:
    """Each rank gets units that lie side by side, in the order in which they came."""
    parts = split_plans([unit[0] for unit in units], num_ranks)
    return [PackedPlans(plan for number in sorted(part) for plan in units[number]) for part in parts]


def _sortable(values: pa.ChunkedArray) -> list[object]:
    """With NULL last, as Arrow sorts it."""
    last = "\U0010ffff" if pa.types.is_string(values.type) else 2**63 - 1
    return list((values.fill_null(last) if values.null_count else values).to_pylist())


def _absent(request_ids: list[str], present: pa.Array) -> list[str]:
    ids = pa.table({"request_id": pa.array(request_ids, pa.string())})
    return list(ids.filter(~among(ids, "request_id", present))["request_id"].to_pylist())
