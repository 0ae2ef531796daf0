"""A follower's view of a run: the requests and groups that are ready, and not yet handed out."""

import logging
import time
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from routelake.errors import InputError
from routelake.lake.internal import Snapshot, snapshot_of
from routelake.lake.run import Run
from routelake.train.data.outages import patience
from routelake.train.data.reading import Member
from routelake.train.data.selection import Selection, conflicts_among

logger = logging.getLogger("routelake.train")

Ending = Literal["finished", "timeout"]


@dataclass(frozen=True)
class Wanted:
    selection: Selection
    annotations: frozenset[str]
    group_size: int | None
    share: tuple[int, int]  # (rank, size) among ranks that do not go in step
    timeout: float


@dataclass(frozen=True)
class Round:
    units: list[list[Member]]  # requests or groups to hand out now
    stale: list[str]
    conflicts: list[str]
    ending: Ending | None  # set once nothing more will arrive


@dataclass(frozen=True)
class _Arrival:
    request_id: str
    tokens: int
    version: int  # the oldest among its segments, or -1


class ReadyRequests:
    """The caller adds to `done` all that a round names, before it takes the next."""

    def __init__(self, run: Run, wanted: Wanted, done: set[str]) -> None:
        self._run, self._wanted, self._done = run, wanted, done
        self.snapshot: Snapshot | None = None  # of the last look
        self._ready: deque[list[_Arrival]] = deque()
        self._held: dict[str, int] = {}  # the number of segments of each of our requests at the last look
        self._conflicts: set[str] = set()
        self._unannotated: set[str] = set()
        self._num_in_partial_groups = 0
        self._ending: Ending | None = None
        # Writers cannot commit during an outage, so that time does not count as a run gone quiet.
        self.patiently = patience(wanted.timeout, self.restart_clock)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._wanted.timeout

    def take(self, count: int, min_version: int) -> Round:
        """`count` units, or none yet; at the end, what is left."""
        if not self._ending:
            self._look()
        units: list[list[_Arrival]] = []
        stale: list[str] = []
        conflicts: list[str] = []
        while self._ready and len(units) < count:
            unit = self._ready.popleft()
            ids = [arrival.request_id for arrival in unit]
            if broken := self._conflicts.intersection(ids):
                logger.warning("run %r: skipping %s: the segments of %r disagree", self._run.name, ids, min(broken))
                conflicts += ids
            elif any(0 <= arrival.version < min_version for arrival in unit):
                stale += ids
            else:
                units.append(unit)
        if len(units) < count and not self._ending:
            if time.monotonic() < self._deadline:
                self._ready.extend(units)
                return Round([], stale, conflicts, None)
            logger.warning("run %r: no request arrived for %g s", self._run.name, self._wanted.timeout)
            self._end("timeout")
        members = [[(arrival.request_id, arrival.tokens) for arrival in unit] for unit in units]
        return Round(members, stale, conflicts, self._ending)

    def _look(self) -> None:
        snapshot = self.patiently(snapshot_of, self._run)
        if self.snapshot and snapshot.state is self.snapshot.state:
            return
        self._queue(snapshot, self.patiently(self._waiting, snapshot))
        self.snapshot = snapshot
        if snapshot.state.finished:
            self._end("finished")

    def _waiting(self, snapshot: Snapshot) -> pa.Table:
        changed = snapshot.changed_since(self.snapshot) if self.snapshot else None
        if changed is None:
            requests = self._wanted.selection.apply(snapshot, snapshot.merged, snapshot.requests)
            fresh = [request_id not in self._done for request_id in requests["request_id"].to_pylist()]
            return requests.filter(pa.array(fresh, pa.bool_()))
        # So that a look costs what is new or waiting, not the whole run.
        return self._wanted.selection.apply(snapshot, *snapshot.lookup((changed | set(self._held)) - self._done))

    def _queue(self, snapshot: Snapshot, requests: pa.Table) -> None:
        """Line up `requests` in place of those of the last look, some of which may have been deleted since."""
        group_size, (rank, num_ranks) = self._wanted.group_size, self._wanted.share
        groups: dict[str, list[_Arrival]] = defaultdict(list)
        held: dict[str, int] = {}
        changed = []
        self._ready.clear()
        names = ["request_id", "group_id", "tokens", "oldest_version", "segments", "annotations"]
        for row, (request_id, group, tokens, version, segments, annotations) in enumerate(
            zip(*requests.select(names).to_pydict().values(), strict=True)
        ):
            if not self._wanted.annotations <= dict(annotations).keys():
                self._unannotated.add(request_id)
                continue
            self._unannotated.discard(request_id)
            key = group if group_size else request_id
            if key is None:
                raise InputError(
                    f"request {request_id!r} has no group, so group_size={group_size} would never yield it; "
                    'leave such requests out with where="group_id IS NOT NULL"'
                )
            if self._held.get(request_id) != segments:
                self.restart_clock()  # also for another rank's share: the run is alive
            if zlib.crc32(key.encode()) % num_ranks != rank:
                continue
            held[request_id] = segments
            if self._held.get(request_id) != segments:
                changed.append(row)
                self._conflicts.discard(request_id)
            groups[key].append(_Arrival(request_id, tokens, version))
            if len(groups[key]) == (group_size or 1):
                self._ready.append(groups.pop(key))
        self._held = held
        self._num_in_partial_groups = sum(map(len, groups.values()))
        self._conflicts |= self.patiently(conflicts_among, snapshot, requests.take(pa.array(changed, pa.int64())))

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        if self._unannotated:
            logger.warning(
                "run %r: %d requests are left out, which never got all of the annotations %s",
                self._run.name,
                len(self._unannotated),
                sorted(self._wanted.annotations),
            )
        if self._num_in_partial_groups:
            logger.warning(
                "run %r: %d requests are left out, in groups that never reached %s",
                self._run.name,
                self._num_in_partial_groups,
                self._wanted.group_size,
            )
