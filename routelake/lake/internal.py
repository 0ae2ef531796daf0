"""What routelake's other packages may know of a run beyond its public methods. It is not released, and may change."""

from routelake.lake.catalog.snapshot import Snapshot
from routelake.lake.format.manifest import Manifest
from routelake.lake.run import Run
from routelake.lake.store import Store
from routelake.lake.upkeep.compact import CompactReport
from routelake.lake.upkeep.task_runner import TaskRunner
from routelake.lake.upkeep.verify import VerifyReport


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
