"""`routelake compact`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import DryRun, LakeUrl, OptionalRun, chosen_runs
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import visible
from routelake.errors import InputError
from routelake.lake.internal import compact_with


def compact(
    lake: LakeUrl,
    run: OptionalRun = None,
    keep_steps: Annotated[
        int | None, typer.Option(min=0, help="Drop the requests from before the last N steps. Their rollups stay.")
    ] = None,
    dry_run: DryRun = False,
    ray: RayAddress = None,
) -> None:
    """Join small files, fold in deletes and overlaps, and checkpoint the catalog. `gc` then frees the space."""
    if keep_steps is not None and run is None:
        raise InputError("--keep-steps drops routing for good, so it needs --run")
    runs = chosen_runs(lake, run)
    with joined(ray) as run_tasks:
        for each in runs:
            report = compact_with(each, run_tasks, keep_steps, dry_run)
            done = f"{report.commits:,} commits into the checkpoint"
            done += f", {report.files_before:,} token files into {report.files_after:,}"
            if keep_steps is not None:
                done += f", {report.expired_requests:,} requests dropped"
            print(visible(f"Run {each.name!r}{' (dry run)' if dry_run else ''}: {done}."))
