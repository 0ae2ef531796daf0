"""`routelake delete`."""

from typing import Annotated

import typer

from routelake.cli.options.filters import StepRange, step_range
from routelake.cli.options.lake import DryRun, LakeUrl, RunName
from routelake.cli.output.terminal import visible
from routelake.errors import InputError
from routelake.lake.lake import Lake


def delete(
    lake: LakeUrl,
    run: RunName,
    request: Annotated[list[str] | None, typer.Option(help="This request id. May be repeated.")] = None,
    prefix: Annotated[str | None, typer.Option(help="The requests whose id starts with this.")] = None,
    steps: StepRange = None,
    attempt: Annotated[
        int | None, typer.Option(help="Only what rewinds have superseded of this attempt's work.")
    ] = None,
    whole_run: Annotated[bool, typer.Option("--whole-run", help="The run itself, with all that it holds.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Delete the requests that meet all the given conditions, or a run. `compact` and `gc` then free the space."""
    if whole_run == (request is not None or prefix is not None or steps is not None or attempt is not None):
        raise InputError("give --request, --prefix, --steps or --attempt, or else --whole-run")
    chosen = step_range(steps)
    opened, verb = Lake(lake), "Would delete" if dry_run else "Deleted"
    target = opened.run(run)
    if not whole_run:
        count = target.delete(request, prefix=prefix, steps=chosen, attempt=attempt, dry_run=dry_run)
        print(visible(f"{verb} {count:,} requests of run {run!r}."))
    elif dry_run:
        print(visible(f"{verb} run {run!r}, with its {len(target.request_ids()):,} requests."))
    else:
        opened.delete_run(run)
        print(visible(f"{verb} run {run!r}."))
