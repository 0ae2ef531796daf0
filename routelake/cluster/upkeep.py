"""Compaction and verification, with a task for each token file. The catalog and the rollups stay with the caller."""

from routelake.cluster.tasks import on_ray
from routelake.lake.internal import CompactReport, VerifyReport, compact_with, verify_with
from routelake.lake.run import Run


def compact(run: Run, *, keep_steps: int | None = None, dry_run: bool = False) -> CompactReport:
    """`Run.compact` on Ray."""
    return compact_with(run, on_ray, keep_steps, dry_run)


def verify(run: Run) -> VerifyReport:
    """`Run.verify` on Ray."""
    return verify_with(run, on_ray)
