"""A run: the requests of one model shape."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar, overload

from routelake import validation
from routelake.errors import InputError, NotFoundError
from routelake.lake.catalog import rewinds
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.manifests import current_manifest
from routelake.lake.catalog.state import CatalogState
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.read.hot_snapshot import read_when_complete
from routelake.lake.read.locating import locate
from routelake.lake.read.plan import Plan
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.snapshot import Positions, Snapshot
from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.lake.store import Store
from routelake.lake.upkeep import hot_removal
from routelake.lake.upkeep.background import Upkeep
from routelake.lake.upkeep.compact import CompactReport, compact
from routelake.lake.upkeep.delete import Conditions, delete_requests, delete_superseded
from routelake.lake.upkeep.passes import Settings
from routelake.lake.upkeep.task_runner import TaskRunner, locally
from routelake.lake.upkeep.upgrade import upgrade
from routelake.lake.upkeep.verify import VerifyReport, verify
from routelake.lake.write.committer import Committer
from routelake.lake.write.limits import Limits
from routelake.lake.write.writer import Writer
from routelake.validation import whole_number

Result = TypeVar("Result")


class Run:
    """Made by `Lake.create_run` and `Lake.run`. Safe to share between threads, to pickle and to fork."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._catalog = Catalog(store, manifest)
        self._fetcher = Fetcher(store)
        self._shown_attempt: int | None = None  # None follows the run through its rewinds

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
    def share_prefixes(self) -> bool:
        return self._manifest.share_prefixes

    @property
    def format_version(self) -> int:
        return self._manifest.format_version

    @property
    def finished(self) -> bool:
        return self._snapshot().state.finished

    @property
    def attempt(self) -> int:
        """0 until the first `rewind`. It asks the store."""
        if self._shown_attempt is not None:
            return self._shown_attempt
        return self._catalog.timeline().attempt

    def rewind(self, step: int, *, launch: str | None = None) -> int:
        """Go back to the start of `step`, and return the new attempt's number. Open the job's writers afterwards.

        What earlier attempts have written at that step or later is superseded, and so is what they still write there.
        Ranks share one attempt if each gives the same `launch`: a text that no other start of the job has.
        """
        step, launch = whole_number("step", step), None if launch is None else validation.text("launch", launch)
        self._refuse_if_past("rewind")
        manifest = current_manifest(self._store, self._manifest)
        if manifest.format_version == 1:
            raise manifest.version.refuse("a rewind")
        attempt = rewinds.rewind(self._store, manifest, step, launch)
        hot_removal.remove_earlier_attempts(self._store, manifest.uid, attempt)
        return attempt

    def upgrade(self, *, share_prefixes: bool = False) -> bool:
        """Move a run of format version 1 to version 2, which release 0.1.0 cannot use. False if it is there already."""
        upgraded = upgrade(self._store, self._manifest, validation.flag("share_prefixes", share_prefixes))
        self._catalog.manifest = current_manifest(self._store, self._manifest)
        return upgraded

    def writer(
        self,
        *,
        source: str | None = None,
        batch_bytes: int = 32 << 20,
        batch_age: float = 5.0,
        max_bytes: int = 256 << 20,
        spool_bytes: int = 8 << 30,
        spool_folder: str | os.PathLike[str] | None = None,
        when_full: Literal["wait", "drop"] = "wait",
        handle_sigterm: bool | None = None,
    ) -> Writer:
        """A new writer, which first sends what the run's earlier writers left in this machine's spool.

        It commits a batch at `batch_bytes` or after `batch_age` seconds. It holds up to `max_bytes` in memory, and up
        to `spool_bytes` on the disk while the store is down or slow. Beyond that `append` waits, or drops the routing.
        With `handle_sigterm=False`, or ROUTELAKE_HANDLE_SIGTERM=0, it installs no handler that flushes on SIGTERM.
        """
        self._refuse_if_past("writer")
        limits = Limits(batch_bytes, batch_age, max_bytes, spool_bytes)
        return Writer(self, source, limits, spool_folder, when_full, handle_sigterm)

    def get(
        self, request_id: str, layers: Iterable[int] | None = None, positions: slice | None = None, timeout: float = 0
    ) -> Routing:
        """One request as of now. With a `timeout`, wait up to that many seconds until it is complete."""
        return self.get_many([validation.text("request_id", request_id)], layers, positions, timeout)[0]

    def get_many(
        self,
        request_ids: Iterable[str],
        layers: Iterable[int] | None = None,
        positions: Positions = None,
        timeout: float = 0,
    ) -> list[Routing]:
        """Like `get`, in the order asked, from one snapshot. `positions` may be a list with a slice for each."""
        ids = validation.texts("request_ids", request_ids)
        timeout = validation.seconds("timeout", timeout)
        layers = list(layers) if isinstance(layers, Iterator) else layers  # they may be needed twice
        return self._read_when_complete(ids, timeout, lambda snapshot: snapshot.get_many(ids, layers, positions))

    @overload
    def locate(
        self, request_ids: Iterable[str], timeout: float = 0, *, missing_ok: Literal[False] = False
    ) -> list[Plan]: ...
    @overload
    def locate(self, request_ids: Iterable[str], timeout: float = 0, *, missing_ok: bool) -> list[Plan | None]: ...
    def locate(
        self, request_ids: Iterable[str], timeout: float = 0, *, missing_ok: bool = False
    ) -> Sequence[Plan | None]:
        """A plan for each request, with which `routelake.fetch` reads it in any process. It waits as `get_many` does.

        With `missing_ok`, a request that is absent gives None, and one that is late a plan that is not `complete`.
        """
        ids, timeout = validation.texts("request_ids", request_ids), validation.seconds("timeout", timeout)
        missing_ok = validation.flag("missing_ok", missing_ok)
        return self._read_when_complete(ids, timeout, lambda snapshot: locate(snapshot, ids, missing_ok), missing_ok)

    def segments(self, request_id: str) -> list[Routing]:
        """A request's segments one by one, unmerged, each from its own `start`. It works on a conflict too."""
        ids = [validation.text("request_id", request_id)]
        return self._read_when_complete(
            ids, 0, lambda snapshot: snapshot.surviving_gc(lambda now: now.segments(ids[0]))
        )

    def request_ids(self) -> list[str]:
        """The ids of all requests, in order."""
        return self._read(lambda snapshot: list(snapshot.requests["request_id"].to_pylist()))

    def files(self) -> list[str]:
        """The paths or URLs of the live token files. Until `compact` they may hold deleted and overlapped rows too."""
        keys = self._read(lambda snapshot: of_kind(snapshot.state.everything.live, Kind.SEGMENT)["file"].unique())
        return sorted(map(self._store.locate, keys.to_pylist()))

    def finish(self) -> None:
        """Mark the run as finished, for those who follow it. Flush or close its writers first."""
        self._refuse_if_past("finish")
        Committer(self._store, self._manifest).commit_alone([{"kind": Kind.FINISH, "attempt": self.attempt}])

    def delete(
        self,
        request_ids: Iterable[str] | None = None,
        *,
        prefix: str | None = None,
        steps: range | None = None,
        attempt: int | None = None,
        dry_run: bool = False,
    ) -> int:
        """Hide the requests that meet all the given conditions, and return how many there were.

        With `attempt`, it takes only what rewinds have superseded of that attempt's work, its metrics included.
        """
        attempt = self._shown_attempt if attempt is None else whole_number("attempt", attempt)
        ids = None if request_ids is None else validation.texts("request_ids", request_ids)
        conditions = Conditions.checked(ids, prefix, steps)
        if attempt is None:
            return self._read(lambda snapshot: delete_requests(snapshot, conditions, dry_run))
        whole_run = self if self._shown_attempt is None else Run(self._store, self._manifest)
        return whole_run._read(lambda snapshot: delete_superseded(snapshot, attempt, conditions, dry_run))

    def compact(self, *, keep_steps: int | None = None, dry_run: bool = False) -> CompactReport:
        """Join small files, drop deleted and overlapped rows, and checkpoint the catalog.

        With `keep_steps`, requests from before the last that many steps are dropped, and their rollups stay.
        One that is not complete is spared while it may still be going.
        """
        return self._compact(keep_steps, dry_run, locally)

    def upkeep(
        self,
        *,
        keep_steps: int | None = None,
        keep_for: str | float | timedelta | None = None,
        keep_bytes: str | int | None = None,
        every: str | float | timedelta = 30,
        grace: str | float | timedelta = 3600,
    ) -> Upkeep:
        """Compact, drop what is past any of the limits, and free the space, on a thread, until it is closed.

        Times are seconds, or texts such as "48h", and `keep_bytes` may be a text such as "2TB".
        """
        self._refuse_if_past("upkeep")
        return Upkeep(self._store, self._manifest, Settings.checked(keep_steps, keep_for, keep_bytes, every, grace))

    def verify(self) -> VerifyReport:
        """Read every live file, and check its checksums and the rollups."""
        return self._verify(locally)

    @property
    def _manifest(self) -> Manifest:
        return self._catalog.manifest

    def _compact(self, keep_steps: int | None, dry_run: bool, run_tasks: TaskRunner) -> CompactReport:
        self._refuse_if_past("compact")
        keep_steps = None if keep_steps is None else whole_number("keep_steps", keep_steps)
        return compact(self._store, self._manifest, keep_steps, dry_run, run_tasks)

    def _verify(self, run_tasks: TaskRunner) -> VerifyReport:
        return verify(lambda: Run(self._store, self._manifest)._snapshot(), run_tasks)

    def _snapshot(self) -> Snapshot:
        return self._snapshot_of(self._catalog.refresh())

    def _snapshot_of(self, state: CatalogState) -> Snapshot:
        state = state if self._shown_attempt is None else state.as_of(self._shown_attempt)
        return Snapshot(self._store, self._manifest, self._fetcher, state)

    def _as_of(self, attempt: int) -> "Run":
        if (attempt := whole_number("attempt", attempt)) > (newest := self.attempt):
            raise NotFoundError(f"run {self.name!r} has no attempt {attempt}: its newest is {newest}")
        run = Run(self._store, self._manifest)
        run._shown_attempt = attempt
        return run

    def _refuse_if_past(self, method: str) -> None:
        if self._shown_attempt is not None:
            raise InputError(f"`{method}` needs the run itself: open it as lake.run({self.name!r}), without `attempt`")

    def _read_when_complete(
        self, ids: list[str], timeout: float, read: Callable[[Snapshot], Result], missing_ok: bool = False
    ) -> Result:
        self._catalog.takes_hot_copies = True
        known = self._snapshot_of(self._catalog.known)
        return read_when_complete(known, self._snapshot, ids, timeout, read, missing_ok)

    def _read(self, read: Callable[[Snapshot], Result]) -> Result:
        return self._snapshot().surviving_gc(read)
