"""A run: the requests of one model shape."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow.compute as pc

from routelake.lake import checks, commit
from routelake.lake.catalog import Catalog
from routelake.lake.commit import Kind
from routelake.lake.errors import IncompleteError, InputError
from routelake.lake.fetch import Fetcher
from routelake.lake.manifest import Manifest
from routelake.lake.publisher import Batch, Publisher
from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.lake.snapshot import Positions, Snapshot
from routelake.lake.store import Store
from routelake.lake.writer import Writer

_FIRST_POLL, _MAX_POLL = 0.01, 0.2  # seconds


class Run:
    """Made by `Lake.create_run` and `Lake.run`. Safe to share between threads, to pickle and to fork."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._catalog = Catalog(store, manifest.name)
        self._fetcher = Fetcher(store)

    def __repr__(self) -> str:
        return f"Run({self.name!r} in {self._store.url}: {self.shape})"

    @property
    def name(self) -> str:
        return self._manifest.name

    @property
    def shape(self) -> ModelShape:
        return self._manifest.shape

    @property
    def model(self) -> str | None:
        return self._manifest.model

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._manifest.metadata

    @property
    def rollup_labels(self) -> tuple[str, ...]:
        return self._manifest.rollup_labels

    @property
    def finished(self) -> bool:
        return self._catalog.refresh().finished

    def writer(
        self,
        *,
        source: str | None = None,
        batch_bytes: int = 32 << 20,
        batch_age: float = 5.0,
        max_bytes: int = 256 << 20,
    ) -> Writer:
        """A new writer. It commits a batch at `batch_bytes` or after `batch_age` seconds, and holds `max_bytes`."""
        source = None if source is None else checks.text("source", source)
        return Writer(self, Publisher(self._store, self._manifest, source), batch_bytes, batch_age, max_bytes)

    def get(
        self, request_id: str, layers: Iterable[int] | None = None, positions: slice | None = None, timeout: float = 0
    ) -> Routing:
        """One request as of now. With a `timeout`, wait up to that many seconds until it is complete."""
        return self.get_many([checks.text("request_id", request_id)], layers, positions, timeout)[0]

    def get_many(
        self,
        request_ids: Iterable[str],
        layers: Iterable[int] | None = None,
        positions: Positions = None,
        timeout: float = 0,
    ) -> list[Routing]:
        """Like `get`, in the order asked, from one snapshot. `positions` may be a list with a slice for each."""
        ids = checks.texts("request_ids", request_ids)
        timeout = checks.seconds("timeout", timeout)
        snapshot = self._await_complete(ids, timeout) if timeout else self._snapshot()
        return snapshot.get_many(ids, layers, positions)

    def segments(self, request_id: str, layers: Iterable[int] | None = None) -> list[Routing]:
        """A request's segments one by one, unmerged, each from its own `start`. It works on a conflict too."""
        return self._snapshot().segments(request_id, layers)

    def request_ids(self) -> list[str]:
        """The ids of all requests, in order."""
        return list(self._snapshot().requests["request_id"].to_pylist())

    def delete(self, request_ids: Iterable[str] | None = None, *, prefix: str | None = None) -> int:
        """Hide these requests, or those whose id starts with `prefix`, and return how many there were."""
        if (request_ids is None) == (prefix is None):
            raise InputError("delete takes either request ids or a prefix")
        state = self._catalog.refresh()
        if prefix is None:
            entries = state.entries_of(checks.texts("request_ids", request_ids))
        else:
            entries = state.live.filter(pc.starts_with(state.live["request_id"], checks.text("prefix", prefix)))
        if len(entries):
            targets = entries.select(commit.ID_COLUMNS).rename_columns(commit.TARGET_COLUMNS).to_pylist()
            self._commit_alone([{"kind": Kind.DELETE, **target} for target in targets])
        return len(entries["request_id"].filter(pc.equal(entries["kind"], Kind.SEGMENT.value)).unique())

    def finish(self) -> None:
        """Mark the run as finished, for those who follow it. Flush or close its writers first."""
        self._commit_alone([{"kind": Kind.FINISH}])

    def _commit_alone(self, entries: list[Mapping[str, Any]]) -> None:
        Publisher(self._store, self._manifest).publish(Batch(entries=[*entries, {"kind": Kind.SEAL}]))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._store, self._manifest, self._fetcher, self._catalog.refresh())

    def _await_complete(self, request_ids: list[str], timeout: float) -> Snapshot:
        deadline, pause = time.monotonic() + timeout, _FIRST_POLL
        state = None
        while True:
            snapshot = self._snapshot()
            if snapshot.state is not state:
                state = snapshot.state
                _, summary = snapshot.lookup(request_ids)
                complete = dict(zip(summary["request_id"].to_pylist(), summary["complete"].to_pylist(), strict=True))
                waiting = [request_id for request_id in request_ids if not complete.get(request_id)]
            if not waiting:
                return snapshot
            if (left := deadline - time.monotonic()) <= 0:
                snapshot.require(waiting, complete)
                raise IncompleteError(
                    f"request {waiting[0]!r} of run {self.name!r} is not complete after {timeout:g} s: "
                    "its final segment or an earlier one has not arrived; timeout=0 reads what is there"
                )
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _MAX_POLL)
