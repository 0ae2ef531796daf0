"""A pass of upkeep over a run, or over all runs of a lake: compact, drop what is past the limits, collect, report."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from routelake import validation
from routelake.errors import FormatError, NotFoundError, RouteLakeError
from routelake.lake.catalog.manifests import read_manifest, run_folders
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import Store
from routelake.lake.upkeep.compact import Compactor, CompactReport
from routelake.lake.upkeep.compaction_round import Goal
from routelake.lake.upkeep.gc import collect
from routelake.lake.upkeep.gc_replaced import collect_replaced
from routelake.lake.upkeep.quantities import duration, size_text
from routelake.lake.upkeep.retention import Retention
from routelake.lake.upkeep.status import UpkeepStatus, read_upkeep_status, write_upkeep_status
from routelake.lake.upkeep.task_runner import TaskRunner, locally

logger = logging.getLogger("routelake")

LISTING_SECONDS = 600  # at least, between two passes that list all files. Only those find what a killed process left.

_ROLLUPS_TO_CHECK = 32  # in such a pass


@dataclass(frozen=True)
class Settings:
    retention: Retention
    grace: float
    every: float | None  # None promises no next pass
    run_tasks: TaskRunner = locally

    @classmethod
    def checked(
        cls,
        keep_steps: Any,
        keep_for: Any,
        keep_bytes: Any,
        every: Any,
        grace: Any,
        run_tasks: TaskRunner = locally,
        as_flags: bool = False,
    ) -> "Settings":
        dashes = "--" * as_flags
        return cls(
            Retention.checked(keep_steps, keep_for, keep_bytes, as_flags),
            duration(f"{dashes}grace", grace, allow_zero=True),
            None if every is None and as_flags else duration(f"{dashes}every", every),
            run_tasks,
        )


@dataclass(frozen=True)
class PassReport:
    compacted: CompactReport
    removed_files: int


class RunUpkeep:
    """The passes over one run."""

    def __init__(self, store: Store, manifest: Manifest, settings: Settings) -> None:
        self.uid = manifest.uid
        self._store, self._manifest, self._settings = store, manifest, settings
        self._compactor = Compactor(store, manifest, settings.run_tasks)
        self._was_too_large = False

    def tend(self, should_stop: Callable[[], bool] = lambda: False, is_last: bool = False) -> PassReport:
        """It raises the first error, after it has done what it still could, and has said so in the lake."""
        settings, compactor = self._settings, self._compactor
        status = read_upkeep_status(self._store, self._manifest) or UpkeepStatus()
        status = replace(status, retention=settings.retention, every=None if is_last else settings.every)
        since_listing = time.time() - status.listed_at.timestamp() if status.listed_at else -1
        lists = not 0 <= since_listing < max(settings.grace, LISTING_SECONDS)
        if lists:
            compactor.damage.clear()
        failure: Exception | None = None
        try:
            goal = Goal(settings.retention, thorough=False, rollups_to_check=_ROLLUPS_TO_CHECK * lists)
            compacted = compactor.compact(goal, should_stop)
            self._warn_if_too_large()
        except NotFoundError:
            raise
        except Exception as error:  # on a full disk, gc is what lets the next compaction succeed
            failure = error
        try:
            status, removed = self._collect(status, lists)
        except Exception as error:
            failure = failure or error
        failure = failure or next(map(FormatError, compactor.damage.values()), None)

        now, highest = datetime.now(UTC), max(compactor.highest_dropped_step, status.dropped_through_step or -1)
        status = replace(status, dropped_through_step=highest if highest >= 0 else status.dropped_through_step)
        if failure:
            with suppress(RouteLakeError):
                write_upkeep_status(
                    self._store, self._manifest, replace(status, failed_at=now, error=describe(failure))
                )
            raise failure
        write_upkeep_status(self._store, self._manifest, replace(status, succeeded_at=now, error=None))
        return PassReport(compacted, removed)

    def _collect(self, status: UpkeepStatus, lists: bool) -> tuple[UpkeepStatus, int]:
        run_keys, grace, compactor = self._manifest.keys, self._settings.grace, self._compactor
        removed = 0
        if compactor.format_version > 1:
            cutoff = time.time() - grace
            number, removed = collect_replaced(
                self._store, run_keys, status.collected, compactor.checkpoint_number, cutoff
            )
            status = replace(status, collected=number)
        if lists or compactor.format_version == 1:
            removed += collect_folder(self._store, run_keys.folder, grace)
            status = replace(status, listed_at=datetime.now(UTC)) if lists else status
        return status, removed

    def _warn_if_too_large(self) -> None:
        limit, nbytes = self._settings.retention.keep_bytes, self._compactor.bytes_in_use
        is_too_large = limit is not None and nbytes > limit
        if limit and is_too_large and not self._was_too_large:
            logger.warning(
                "run %r takes %s, over its limit of %s: retention keeps the newest step, and open requests",
                self._manifest.name,
                size_text(nbytes),
                size_text(limit),
            )
        self._was_too_large = is_too_large


class LakeUpkeep:
    """The passes over a lake's runs, or over the one with this name. It follows them as they come and go."""

    def __init__(self, store: Store, name: str | None, settings: Settings) -> None:
        self._store, self._name, self._settings = store, name, settings
        if name is not None:
            validation.text("a run's name", name)
        self._runs: dict[str, RunUpkeep] = {}
        self._next_collection: dict[str, float] = {}  # of the folders that have no run

    def tend(self) -> dict[str, PassReport | Exception]:
        """By the runs' names. It raises only if it cannot tell which runs there are, or finds none."""
        folders = run_folders(self._store)
        if self._name is not None:
            folders = [folder for folder in folders if folder == keys.run_folder(self._name)]
        if not folders:
            what = "are no runs" if self._name is None else f"is no run {self._name!r}"
            raise NotFoundError(f"there {what} in {self._store.url}")
        outcomes: dict[str, PassReport | Exception] = {}
        for folder in folders:
            name = keys.run_name(folder)
            try:
                if manifest := read_manifest(self._store, folder):
                    name = manifest.name
                    outcomes[name] = self._upkeep_of(manifest).tend()
                else:
                    self._collect_deleted(folder)
            except NotFoundError:
                pass  # deleted meanwhile
            except Exception as error:
                outcomes[name] = error
        return outcomes

    def _upkeep_of(self, manifest: Manifest) -> RunUpkeep:
        folder = manifest.keys.folder
        if folder not in self._runs or self._runs[folder].uid != manifest.uid:
            self._runs[folder] = RunUpkeep(self._store, manifest, self._settings)
        return self._runs[folder]

    def _collect_deleted(self, folder: str) -> None:
        if self._runs.pop(folder, None) or time.monotonic() >= self._next_collection.get(folder, 0):
            collect_folder(self._store, folder, self._settings.grace)
            self._next_collection[folder] = time.monotonic() + LISTING_SECONDS


def collect_folder(store: Store, folder: str, grace: float) -> int:
    report, failures = collect(store, [folder], grace, dry_run=False)
    for error in failures.values():
        raise error
    return len(report.files)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RouteLakeError) else repr(error)
