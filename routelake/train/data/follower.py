"""Following a run while it is written, for asynchronous RL."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from routelake import validation
from routelake.errors import InputError
from routelake.lake.internal import Mark, empty_snapshot, manifest_of, store_of
from routelake.lake.run import Run
from routelake.train.data.collation import Collator
from routelake.train.data.dataset import PADDED_RIGHT, check_run
from routelake.train.data.ranks import Ranks
from routelake.train.data.reading import BatchReader, Item
from routelake.train.data.ready_requests import ReadyRequests, Wanted
from routelake.train.data.selection import Selection
from routelake.validation import whole_number

_FIRST_POLL, _MAX_POLL = 0.01, 0.25  # seconds


class Follower(IterableDataset[Any]):
    """Yields batches of complete requests as writers commit them, each request once, until the run is finished.

    With `group_size` it waits for that many requests of a group, and `batch_size` counts groups. A request waits until
    it has the `annotations` named, and matches `steps`, `episodes`, `labels` and `where`. With `keep_episodes`, an
    episode counts as one request, which waits until all of its own are complete and one has the annotations.

    It ends after `timeout` seconds of waiting in which no request arrives. While the store is away it waits, and raises
    the store's error after `timeout` seconds of that. Ranks from torch.distributed go in step, with equally many
    batches, and only the first reads the catalog. Ranks that are given share the groups or requests by a hash, and
    never wait for each other.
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
        episodes: str | int | Iterable[str | int] | None = None,
        keep_episodes: bool = False,
    ) -> None:
        self._run, self._ranks = check_run(run), Ranks.of(rank, world_size)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._wanted = Wanted(
            Selection.of(steps, labels, where, episodes),
            frozenset(validation.texts("annotations", annotations)),
            None if group_size is None else whole_number("group_size", group_size, 1),
            bool(keep_episodes),
            (0, 1) if self._ranks.collective else (self._ranks.rank, self._ranks.size),
            float("inf") if timeout is None else validation.seconds("timeout", timeout),
        )
        self._reader = BatchReader.of(run, layers, positions, collator)
        empty = empty_snapshot(store_of(run), manifest_of(run))
        self._wanted.selection.apply(empty, *empty.lookup([]))  # bad SQL fails now, and on every rank
        # In shared memory, where a DataLoader's worker sees it change.
        self._min_version = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self.min_policy_version = min_policy_version
        self._done: dict[str, Mark | None] = {}  # yielded or skipped; None if a state of version 0.1 said so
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
        """The requests that were yielded or skipped, each with what tells it from a later one of its id."""
        marks = [mark and tuple(mark) for mark in self._done.values()]
        return {"run": self._run.name, "done": list(self._done), "marks": marks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("run") != self._run.name:
            raise InputError(f"this state is not that of a follower of run {self._run.name!r}")
        marks = state.get("marks") or [None] * len(state["done"])
        self._done = {name: mark and Mark(*mark) for name, mark in zip(state["done"], marks, strict=True)}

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
            # The ranks meet after every look, so that none sits in a collective until that times out.
            taken = self._ranks.from_the_first(lambda: ready.take(self._batch_size, in_step, self.min_policy_version))
            for request_id in taken.forgotten:
                self._done.pop(request_id, None)
            self._done.update(taken.stale | taken.conflicts)
            self.num_stale += len(taken.stale)
            self.num_conflicts += len(taken.conflicts)
            if taken.shares:
                [item] = ready.patiently(self._reader.read, [list(taken.shares[rank])])
                self._done.update(taken.handed)
                yield item
                ready.restart_clock()
                pause = _FIRST_POLL
            elif taken.ending:
                self.timed_out = taken.ending == "timeout"
                return
            else:
                time.sleep(pause)
                pause = min(1.5 * pause, _MAX_POLL)
