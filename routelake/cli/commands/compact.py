"""`routelake compact`."""

from functools import partial
from typing import Annotated

import typer

from routelake.cli.options.every_run import ChosenRuns
from routelake.cli.options.lake import DryRun, LakeUrl, OptionalRun
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import visible
from routelake.errors import InputError
from routelake.lake.internal import TaskRunner, compact_with
from routelake.lake.run import Run


def compact(
    lake: LakeUrl,
    run: OptionalRun = None,
    keep_steps: Annotated[
        int | None, typer.Option(min=0, help="Drop the requests from before the last N steps. Their rollups stay.")
    ] = None,
    dry_run: DryRun = False,
    ray: RayAddress = None,
) -> None:
    """Join small files, drop deleted and overlapped rows, and checkpoint the catalog. `gc` then frees the space."""
    if keep_steps is not None and run is None:
        raise InputError("--keep-steps drops routing for good, so it needs --run")
    runs = ChosenRuns(lake, run)
    with joined(ray) as run_tasks:
        runs.apply(partial(_compact, run_tasks, keep_steps, dry_run))


def _compact(run_tasks: TaskRunner, keep_steps: int | None, dry_run: bool, run: Run) -> None:
    report = compact_with(run, run_tasks, keep_steps, dry_run)
    done = f"{report.commits:,} commits into the checkpoint"
    done += f", {report.files_before:,} token files into {report.files_after:,}"
    if keep_steps is not None:
        done += f", {report.expired_requests:,} requests dropped"
    print(visible(f"Run {run.name!r}{' (dry run)' if dry_run else ''}: {done}."))
