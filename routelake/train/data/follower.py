"""Following a run while it is written, for asynchronous RL."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.data import IterableDataset, get_worker_info

from routelake import validation
from routelake.errors import InputError
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run
from routelake.train.data.collation import Collator
from routelake.train.data.dataset import PADDED_RIGHT, check_run
from routelake.train.data.outages import patience
from routelake.train.data.reading import BatchReader, Item
from routelake.train.data.ready_requests import ReadyRequests, Round, Wanted
from routelake.train.data.schedule import Ranks
from routelake.train.data.selection import Selection
from routelake.validation import whole_number

_FIRST_POLL, _MAX_POLL = 0.01, 0.25  # seconds


class Follower(IterableDataset[Any]):
    """Yields batches of complete requests as writers commit them, each request once, until the run is finished.

    With `group_size` it waits for that many requests of a group, and `batch_size` counts groups. A request waits until
    it has the `annotations` named, and matches `steps`, `labels` and `where`. It ends after `timeout` seconds of
    waiting in which no request arrives. Ranks from torch.distributed go in step, with equally many batches. Ranks that
    are given share the groups or requests by a hash, and never wait for each other. While the store is away it waits,
    and raises the store's error after `timeout` seconds of that.
    """

    def __init__(
        self,
        run: Run,
        batch_size: int = 1,
        *,
        group_size: int | None = None,
        min_policy_version: int = 0,
        timeout: float | None = None,
        annotations: Iterable[str] = (),
        steps: int | Iterable[int] | None = None,
        labels: Mapping[str, Any] | None = None,
        where: str | None = None,
        layers: Iterable[int] | None = None,
        positions: slice | None = None,
        collator: Collator | None = PADDED_RIGHT,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._run, self._ranks = check_run(run), Ranks.of(rank, world_size)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._wanted = Wanted(
            Selection.of(steps, labels, where),
            frozenset(validation.texts("annotations", annotations)),
            None if group_size is None else whole_number("group_size", group_size, 1),
            (0, 1) if self._ranks.collective else (self._ranks.rank, self._ranks.size),
            float("inf") if timeout is None else validation.seconds("timeout", timeout),
        )
        snapshot = patience(self._wanted.timeout)(snapshot_of, run)
        self._reader = BatchReader.of(snapshot, layers, positions, collator)
        self._wanted.selection.apply(snapshot, *snapshot.lookup([]))  # bad SQL fails now, and on every rank
        # In shared memory, where a DataLoader's worker sees it change.
        self._min_version = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self.min_policy_version = min_policy_version
        self._done: set[str] = set()  # yielded or skipped
        self.num_stale = 0
        self.num_conflicts = 0
        self.timed_out = False

    @property
    def min_policy_version(self) -> int:
        """A request with a segment of an older policy version is skipped, and its group with it. Set it any time."""
        return int(self._min_version)

    @min_policy_version.setter
    def min_policy_version(self, version: int) -> None:
        self._min_version.fill_(max(whole_number("min_policy_version", version, -(2**63)), 0))

    def state_dict(self) -> dict[str, Any]:
        """The requests that were yielded or skipped."""
        return {"run": self._run.name, "done": list(self._done)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("run") != self._run.name:
            raise InputError(f"this state is not that of a follower of run {self._run.name!r}")
        self._done = set(state["done"])

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        if info and self._ranks.collective:
            raise InputError(
                "a DataLoader's workers cannot keep ranks in step: use num_workers=0, or give rank and world_size"
            )
        # A DataLoader asks its workers in turn, so one that waits for its share would hold up the others' batches.
        return iter(()) if info and info.id else self._iterate()

    def _iterate(self) -> Iterator[Item]:
        rank, in_step = (self._ranks.rank, self._ranks.size) if self._ranks.collective else (0, 1)
        ready = ReadyRequests(self._run, self._wanted, self._done)
        self.timed_out, pause = False, _FIRST_POLL
        while True:
            message: list[Any] = [None if rank else ready.take(self._batch_size * in_step, self.min_policy_version)]
            if in_step > 1:  # after every look, so that no rank sits in a collective until that times out
                distributed.broadcast_object_list(message, src=0)
            taken: Round = message[0]
            self._done.update(taken.stale, taken.conflicts)
            self.num_stale += len(taken.stale)
            self.num_conflicts += len(taken.conflicts)
            if taken.units:
                first, stop = (-(-number * len(taken.units) // in_step) for number in (rank, rank + 1))
                members = [member for unit in taken.units[first:stop] for member in unit]
                snapshot = ready.snapshot or ready.patiently(snapshot_of, self._run)
                [item] = ready.patiently(self._reader.read, snapshot, [members])
                self._done.update(request_id for unit in taken.units for request_id, _ in unit)
                yield item
                ready.restart_clock()
                pause = _FIRST_POLL
            elif taken.ending:
                self.timed_out = taken.ending == "timeout"
                return
            else:
                time.sleep(pause)
                pause = min(1.5 * pause, _MAX_POLL)
