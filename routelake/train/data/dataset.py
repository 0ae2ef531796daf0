"""A PyTorch dataset over the complete requests of a run, as they were when it was made."""

import ctypes
import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info

from routelake import validation
from routelake.errors import InputError
from routelake.lake.internal import Plan, checked_plans, manifest_of, snapshot_of
from routelake.lake.run import Run
from routelake.train.data.chosen_requests import ChosenRequests
from routelake.train.data.collation import Collator
from routelake.train.data.outages import patience
from routelake.train.data.ranks import Ranks
from routelake.train.data.reading import BatchReader, Item
from routelake.train.data.schedule import Schedule, Units
from routelake.train.data.selection import Selection
from routelake.validation import whole_number

PADDED_RIGHT = Collator()

# How units are dealt to ranks. A state that names no way is of version 0.1, whose epoch goes on as it began.
_IN_ORDER, _BY_FILE = 1, 2

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class RoutingDataset(IterableDataset[Any]):
    """Yields this rank's batches, so a DataLoader takes it with `batch_size=None`.

    `steps`, `episodes`, `request_ids`, `labels` and `where` (SQL over the columns of the `requests` view) must all
    match. With `plans` from `Run.locate` in their place, it reads no catalog. With `keep_groups` or `keep_episodes`,
    `batch_size` counts those. With `collator=None`, a batch is a list of `Routing`. Without `rank` and `world_size`
    they come from torch.distributed; then every rank must make this call, and only the first reads the catalog.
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
        episodes: str | int | Iterable[str | int] | None = None,
        keep_episodes: bool = False,
        plans: Iterable[Plan] | None = None,
    ) -> None:
        batch_size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed)
        window_tokens = whole_number("window_tokens", window_tokens, 1)
        self._prefetch = whole_number("prefetch", prefetch)
        ranks, selection = Ranks.of(rank, world_size), Selection.of(steps, labels, where, episodes)
        self._store_timeout = validation.seconds("store_timeout", store_timeout)
        self._reader = BatchReader.of(check_run(run), layers, positions, collator)
        ids = None if request_ids is None else validation.texts("request_ids", request_ids)
        if plans is None:
            self._chosen = ranks.from_the_first(lambda: patience(self._store_timeout)(_choose, run, selection, ids))
        elif ids is None and selection.takes_all:
            self._chosen = ChosenRequests.of(checked_plans(plans, none_ok=False), manifest_of(run))
        else:
            raise InputError("give plans alone, without steps, episodes, request_ids, labels or where")

        together = ["group"] * bool(keep_groups) + ["episode"] * bool(keep_episodes)
        self._members, self._unit_starts = self._chosen.units(together)
        self._ids = self._chosen.table["request_id"].take(self._members)
        num_units, tokens = len(self._unit_starts) - 1, int(self._chosen.table["tokens"].to_numpy().sum())
        window = max(round(window_tokens * num_units / (tokens * batch_size)), 1)
        neighbours = self._chosen.neighbours(self._members, self._unit_starts)
        self._schedule = Schedule(
            num_units, batch_size, ranks, bool(drop_last), window, seed if shuffle else None, neighbours
        )
        # Not the rank: all ranks are at the same batch, so one's state serves them all.
        options = num_units, batch_size, ranks.size, bool(drop_last), window, self._schedule.seed
        self._fingerprint = _digest(self._ids, options)
        # In shared memory, where persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._progress = _begin(0) | {"worker": 0, "workers": 1}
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
            self._progress, self._resuming = self._progress | _begin(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come. With workers, ask torchdata's StatefulDataLoader, which asks each."""
        return {"fingerprint": self._fingerprint, "contents": self._chosen.contents, **self._progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from there."""
        if not isinstance(state, Mapping) or state.get("fingerprint") != self._fingerprint:
            raise InputError(
                "this state is of a dataset with other requests, other options or another world size; "
                "if the run has grown since, choose the same requests again by steps or ids"
            )
        if state["contents"] != self._chosen.contents if "contents" in state else self._chosen.rewound:
            raise InputError(
                "this state is of other requests with the same ids: a rewind or a delete has replaced some since; "
                "go on without the state, or choose only steps from before the rewind"
            )
        state = {"dealing": _IN_ORDER, **state}
        self._progress, self._resuming = {name: state[name] for name in self._progress}, True

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        place = {"worker": info.id, "workers": info.num_workers} if info else {"worker": 0, "workers": 1}
        if not self._resuming:
            self._progress = _begin(int(self._epoch))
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

    def _windows(self, epoch: int, batches: int, worker: int, workers: int, dealing: int) -> Iterator[list[Units]]:
        """What is left of one worker's batches.

        Workers take turns by the batch, which keeps the order. In a shuffle they take turns by the window, so that
        each row group is decoded by one of them.
        """
        schedule = self._schedule if dealing == _BY_FILE else replace(self._schedule, neighbours=None)
        window = schedule.window
        turn = 1 if schedule.seed is None else window
        own = (units for n, units in enumerate(schedule.batches(epoch)) if n // turn % workers == worker)
        left, size = islice(own, batches, None), window - batches % window
        while taken := list(islice(left, size)):
            yield taken
            size = window

    def _read(self, batches: list[Units]) -> Iterator[Item]:
        rows = [[row for unit in units for row in range(*self._unit_starts[unit : unit + 2])] for units in batches]
        plans = iter(self._chosen.plans.take(self._members[[row for own in rows for row in own]].tolist()))
        items = patience(self._store_timeout)(self._reader.read, [list(islice(plans, len(own))) for own in rows])
        _release_free_memory()
        return items


def _begin(epoch: int) -> dict[str, int]:
    return {"epoch": epoch, "batches": 0, "dealing": _BY_FILE}


def check_run(run: object) -> Run:
    if not isinstance(run, Run):
        raise InputError(f"run must come from Lake.run or Lake.create_run, not be {run!r}")
    return run


def _release_free_memory() -> None:
    """Arrow and glibc keep what each decoding thread freed. Over an epoch that grew to twice the windows' own size."""
    pa.default_memory_pool().release_unused()
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def _choose(run: Run, selection: Selection, request_ids: list[str] | None) -> ChosenRequests:
    return snapshot_of(run).surviving_gc(lambda snapshot: ChosenRequests.selected(snapshot, selection, request_ids))


def _digest(request_ids: pa.Array | pa.ChunkedArray, options: object) -> str:
    digest = hashlib.sha256(repr(options).encode())
    for first in range(0, len(request_ids), 4096):
        digest.update(repr(request_ids[first : first + 4096].to_pylist()).encode())
    return digest.hexdigest()
