"""All that routelake's other packages may know of a lake beyond its public objects. It is not released, and may change.

They may also use `format/`, `store/`, `shape.py` and `threads.py`, which know nothing of a run's state.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from routelake.errors import InputError, NotFoundError, RouteLakeError
from routelake.lake.catalog.each_run import RUN_FAULTS, ByRun, each_run
from routelake.lake.catalog.merge import NO_TOKEN_IDS, Merged, column
from routelake.lake.catalog.references import whole_segments
from routelake.lake.catalog.state import CatalogState, named_requests
from routelake.lake.format.manifest import Manifest
from routelake.lake.lake import Lake
from routelake.lake.read.fetching import read_plans
from routelake.lake.read.identity import Mark, beginning_of, is_another, uid_of
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.locating import plans_of
from routelake.lake.read.plan import PackedPlans, Plan, checked_plans, split_plans
from routelake.lake.read.ranged_fetch import Fetcher, files_of
from routelake.lake.read.snapshot import Snapshot, check_positions
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.store import Store
from routelake.lake.upkeep.compact import CompactReport
from routelake.lake.upkeep.gc import GcReport
from routelake.lake.upkeep.passes import LakeUpkeep, PassReport, Settings, describe
from routelake.lake.upkeep.status import UpkeepStatus, read_upkeep_status, stored_bytes
from routelake.lake.upkeep.task_runner import TaskRunner, locally
from routelake.lake.upkeep.verify import VerifyReport

__all__ = [
    "NO_TOKEN_IDS",
    "RUN_FAULTS",
    "ByRun",
    "CompactReport",
    "Fetcher",
    "LakeUpkeep",
    "LiveRollups",
    "Mark",
    "Merged",
    "PackedPlans",
    "PassReport",
    "Plan",
    "Settings",
    "Snapshot",
    "TaskRunner",
    "UpkeepStatus",
    "VerifyReport",
    "beginning_of",
    "check_positions",
    "checked_plans",
    "column",
    "compact_with",
    "describe",
    "empty_snapshot",
    "files_of",
    "gc_each_run",
    "is_another",
    "join_run",
    "lake_upkeep",
    "locally",
    "manifest_of",
    "named_requests",
    "plans_of",
    "read_plans",
    "read_runs",
    "read_upkeep_status",
    "snapshot_of",
    "split_plans",
    "store_of",
    "stored_bytes",
    "uid_of",
    "verify_with",
    "whole_segments",
]

Result = TypeVar("Result")


def join_run(
    lake: Lake, name: str, shape: ModelShape, rollup_labels: Iterable[str] | None, model: str | None, shares: bool
) -> Run:
    """For a job's engines and trainers, of which the first creates the run. Only that one's `model` and `shares` count.

    A model's folder may differ from process to process.
    """
    try:
        lake.run(name)
    except NotFoundError:
        with suppress(InputError):  # another process has just made it, or the call below names the cause again
            return lake.create_run(name, shape, model=model, rollup_labels=rollup_labels, share_prefixes=shares)
    return lake.create_run(name, shape, rollup_labels=rollup_labels)


def read_runs(lake: Lake, read: Callable[[Run], Result]) -> ByRun[Result]:
    """`read` of each run, as in `read_runs(lake, snapshot_of).warned()`. An unreadable run costs only itself."""
    return each_run(lake._store, lambda manifest: read(Run(lake._store, manifest)))


def empty_snapshot(store: Store, manifest: Manifest) -> Snapshot:
    """Of a run without commits. It never touches the store."""
    return Snapshot(store, manifest, Fetcher(store), CatalogState())


def snapshot_of(run: Run) -> Snapshot:
    """The run as of now. All reads from one snapshot agree."""
    return run._snapshot()


def manifest_of(run: Run) -> Manifest:
    return run._manifest


def store_of(run: Run) -> Store:
    return run._store


def compact_with(run: Run, run_tasks: TaskRunner, keep_steps: int | None, dry_run: bool) -> CompactReport:
    """`run.compact`, with the token files rewritten wherever `run_tasks` sends them."""
    return run._compact(keep_steps, dry_run, run_tasks)


def verify_with(run: Run, run_tasks: TaskRunner) -> VerifyReport:
    return run._verify(run_tasks)


def lake_upkeep(lake: Lake, run: str | None, settings: Settings) -> LakeUpkeep:
    return LakeUpkeep(lake._store, run, settings)


def gc_each_run(lake: Lake, run: str | None, grace: float, dry_run: bool) -> tuple[GcReport, dict[str, RouteLakeError]]:
    """`lake.gc`, with the error of each run that failed in place of raising."""
    return lake._gc(run, grace, dry_run)
