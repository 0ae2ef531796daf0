"""A PyTorch dataset over the complete requests of a run, as they were when it was made."""

import ctypes
import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as distributed
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from routelake import validation
from routelake.errors import IncompleteError, InputError, NotFoundError
from routelake.lake.internal import Snapshot, snapshot_of
from routelake.lake.run import Run
from routelake.train.data.collation import Collator
from routelake.train.data.outages import patience
from routelake.train.data.reading import BatchReader, Item, Member
from routelake.train.data.schedule import Ranks, Schedule, Units
from routelake.train.data.selection import Selection
from routelake.validation import whole_number

PADDED_RIGHT = Collator()

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class RoutingDataset(IterableDataset[Any]):
    """Yields this rank's batches, so a DataLoader takes it with `batch_size=None`.

    `steps`, `request_ids`, `labels` and `where` (SQL over the columns of the `requests` view) must all match.
    With `keep_groups`, `batch_size` counts groups. With `collator=None`, a batch is a list of `Routing`.
    Without `rank` and `world_size` they come from torch.distributed, and then every rank must make this call.
    Each worker fetches about `window_tokens` at once, and `prefetch` such windows ahead. While the store is away it
    waits, and raises the store's error after `store_timeout` seconds.
    """

    def __init__(
        self,
        run: Run,
        batch_size: int = 8,
        *,
        steps: int | Iterable[int] | None = None,
        request_ids: Iterable[str] | None = None,
        labels: Mapping[str, Any] | None = None,
        where: str | None = None,
        layers: Iterable[int] | None = None,
        positions: slice | None = None,
        collator: Collator | None = PADDED_RIGHT,
        keep_groups: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        window_tokens: int = 1 << 18,
        prefetch: int = 1,
        store_timeout: float = 300,
    ) -> None:
        batch_size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed)
        window_tokens = whole_number("window_tokens", window_tokens, 1)
        self._prefetch = whole_number("prefetch", prefetch)
        ranks, selection = Ranks.of(rank, world_size), Selection.of(steps, labels, where)
        self._store_timeout = validation.seconds("store_timeout", store_timeout)
        patiently = patience(self._store_timeout)
        self._snapshot = patiently(snapshot_of, check_run(run))
        self._reader = BatchReader.of(self._snapshot, layers, positions, collator)
        ids = None if request_ids is None else validation.texts("request_ids", request_ids)
        chosen = patiently(_choose, self._snapshot, selection, ids)
        if ranks.collective and (agreed := _first_ranks_choice(chosen, ranks)) is not None:
            self._snapshot = patiently(snapshot_of, run)
            chosen = patiently(_choose, self._snapshot, Selection.of(None, None, None), agreed)
        if not len(chosen):
            raise NotFoundError(f"run {run.name!r} has no complete request that matches")

        members, self._unit_starts = _units(chosen, keep_groups)
        self._ids = chosen["request_id"].take(members).combine_chunks()
        self._tokens = chosen["tokens"].to_numpy()[members]
        num_units = len(self._unit_starts) - 1
        window = max(round(window_tokens * num_units / (int(self._tokens.sum()) * batch_size)), 1)
        self._schedule = Schedule(num_units, batch_size, ranks, bool(drop_last), window, seed if shuffle else None)
        # Not the rank: all ranks are at the same batch, so one's state serves them all.
        options = num_units, batch_size, ranks.size, bool(drop_last), window, self._schedule.seed
        self._fingerprint = _digest(self._ids, options)
        # In shared memory, where persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._progress = {"epoch": 0, "batches": 0, "worker": 0, "workers": 1}
        self._resuming = False

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        return self._schedule.num_batches

    @property
    def request_ids(self) -> list[str]:
        """The chosen requests of all ranks, unshuffled."""
        return list(self._ids.to_pylist())

    def set_epoch(self, epoch: int) -> None:
        """Shuffle anew for the iterations to come. It reaches persistent workers too."""
        self._epoch.fill_(whole_number("epoch", epoch))
        if self._progress["epoch"] != epoch:
            self._progress, self._resuming = self._progress | {"epoch": epoch, "batches": 0}, False

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come. With workers, ask torchdata's StatefulDataLoader, which asks each."""
        return {"fingerprint": self._fingerprint, **self._progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from there."""
        if not isinstance(state, Mapping) or state.get("fingerprint") != self._fingerprint:
            raise InputError(
                "this state is of a dataset with other requests, other options or another world size; "
                "if the run has grown since, choose the same requests again by steps or ids"
            )
        self._progress, self._resuming = {name: state[name] for name in self._progress}, True

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        place = {"worker": info.id, "workers": info.num_workers} if info else {"worker": 0, "workers": 1}
        if not self._resuming:
            self._progress = {"epoch": int(self._epoch), "batches": 0}
        elif self._progress["batches"] and not place.items() <= self._progress.items():
            raise InputError("this state was saved with other workers: save and load it through a StatefulDataLoader")
        self._progress, self._resuming = self._progress | place, False
        return self._iterate(self._progress)

    def _iterate(self, progress: dict[str, int]) -> Iterator[Item]:
        pending: deque[Future[Iterator[Item]]] = deque()
        windows = self._windows(**progress)
        pool = ThreadPoolExecutor(1, "routelake-prefetch")
        try:
            while True:
                pending.extend(pool.submit(self._read, w) for w in islice(windows, 1 + self._prefetch - len(pending)))
                if not pending:
                    return
                for item in pending.popleft().result():
                    progress["batches"] += 1
                    yield item
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _windows(self, epoch: int, batches: int, worker: int, workers: int) -> Iterator[list[Units]]:
        """What is left of one worker's batches.

        Workers take turns by the batch, which keeps the order. In a shuffle they take turns by the window, so that
        each row group is decoded by one of them.
        """
        window = self._schedule.window
        turn = 1 if self._schedule.seed is None else window
        own = (units for n, units in enumerate(self._schedule.batches(epoch)) if n // turn % workers == worker)
        left, size = islice(own, batches, None), window - batches % window
        while taken := list(islice(left, size)):
            yield taken
            size = window

    def _read(self, batches: list[Units]) -> Iterator[Item]:
        members = [self._members(units) for units in batches]
        items = patience(self._store_timeout)(self._reader.read, self._snapshot, members)
        _release_free_memory()
        return items

    def _members(self, units: Units) -> list[Member]:
        rows = (row for unit in units for row in range(*self._unit_starts[unit : unit + 2]))
        return [(self._ids[row].as_py(), int(self._tokens[row])) for row in rows]


def check_run(run: object) -> Run:
    if not isinstance(run, Run):
        raise InputError(f"run must come from Lake.run or Lake.create_run, not be {run!r}")
    return run


def _release_free_memory() -> None:
    """Arrow and glibc keep what each decoding thread freed. Over an epoch that grew to twice the windows' own size."""
    pa.default_memory_pool().release_unused()
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def _choose(snapshot: Snapshot, selection: Selection, request_ids: list[str] | None) -> pa.Table:
    """Requests that are asked for by id come in that order, once each, and must be complete."""
    if request_ids is None:
        return selection.apply(snapshot, snapshot.merged, snapshot.requests)
    merged, requests = snapshot.lookup(request_ids)
    snapshot.require(request_ids, requests["request_id"].to_pylist())
    if unfinished := requests["request_id"].filter(pc.invert(requests["complete"])).to_pylist():
        raise IncompleteError(
            f"request {unfinished[0]!r} of run {snapshot.manifest.name!r} is not complete: "
            "its final segment or an earlier one has not arrived"
        )
    chosen = selection.apply(snapshot, merged, requests)
    asked = pa.array(request_ids, chosen["request_id"].type)
    return chosen.take(pc.sort_indices(pc.index_in(chosen["request_id"], asked)))


def _first_ranks_choice(chosen: pa.Table, ranks: Ranks) -> list[str] | None:
    """Ranks that look at a growing run see different requests. None if these all saw the same."""
    digests: list[Any] = [None] * ranks.size
    distributed.all_gather_object(digests, _digest(chosen["request_id"], chosen["tokens"].to_numpy().sum()))
    if len(set(digests)) == 1:
        return None
    message = [chosen["request_id"].to_pylist()]
    distributed.broadcast_object_list(message, src=0)
    return list(message[0])


def _units(chosen: pa.Table, keep_groups: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows in order of their units, and where each unit starts. A group stands where its first request did."""
    units = np.arange(len(chosen))
    if keep_groups:
        groups = chosen["group_id"].combine_chunks()
        firsts = pc.index_in(groups, groups, skip_nulls=True).fill_null(-1).to_numpy()
        units = np.where(firsts < 0, units, firsts)
    members = np.argsort(units, kind="stable")
    return members, np.flatnonzero(np.diff(units[members], prepend=-1, append=-1))


def _digest(request_ids: pa.Array | pa.ChunkedArray, options: object) -> str:
    digest = hashlib.sha256(repr(options).encode())
    for first in range(0, len(request_ids), 4096):
        digest.update(repr(request_ids[first : first + 4096].to_pylist()).encode())
    return digest.hexdigest()
