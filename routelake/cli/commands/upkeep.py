"""`routelake upkeep`."""

from datetime import datetime
from time import sleep
from typing import Annotated

import typer

from routelake.cli.options.every_run import raise_failures
from routelake.cli.options.lake import LakeUrl, OptionalRun
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import note, visible
from routelake.errors import RouteLakeError
from routelake.lake.internal import LakeUpkeep, PassReport, Settings, describe, lake_upkeep
from routelake.lake.lake import Lake


def upkeep(
    lake: LakeUrl,
    run: OptionalRun = None,
    once: Annotated[bool, typer.Option("--once", help="Make one pass, and exit with 1 if a run failed.")] = False,
    keep_steps: Annotated[int | None, typer.Option(metavar="N", help="Keep each run's last N steps.")] = None,
    keep_for: Annotated[str | None, typer.Option(metavar="TIME", help="Keep requests for so long: 48h.")] = None,
    keep_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help="Keep each run below this: 2TB.")] = None,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="The pause between passes: 30s. With --once, your schedule's.")
    ] = None,
    grace: Annotated[str, typer.Option(metavar="TIME", help="For how long a file stays after its last use.")] = "1h",
    ray: RayAddress = None,
) -> None:
    """Keep a lake small and quick: compact, drop what is past the limits, and free the space, again and again."""
    with joined(ray) as run_tasks:
        every = "30s" if every is None and not once else every
        settings = Settings.checked(keep_steps, keep_for, keep_bytes, every, grace, run_tasks, as_flags=True)
        passes = lake_upkeep(Lake(lake), run, settings)
        if once:
            raise_failures({name: RouteLakeError(error) for name, error in _tend(passes, quiet=False).items()})
        else:
            _loop(passes, settings.every or 0)


def _loop(passes: LakeUpkeep, every: float) -> None:
    """It says what a pass did, and each failure once."""
    known: list[str] | None = None
    while True:
        try:
            failures = [f"run {name!r}: {error}" for name, error in _tend(passes, quiet=known is not None).items()]
        except RouteLakeError as error:
            failures = [str(error)]
        for failure in failures:
            if failure not in (known or ()):
                note(f"{_now()} routelake: {failure}. Upkeep tries again at each pass.")
        known = failures
        sleep(every)


def _tend(passes: LakeUpkeep, quiet: bool) -> dict[str, str]:
    """Return the errors by run."""
    outcomes = passes.tend()
    for name, report in outcomes.items():
        if isinstance(report, PassReport):
            compacted = report.compacted
            if not quiet or compacted.commits or compacted.expired_requests or report.removed_files:
                done = f"{compacted.commits:,} commits into the checkpoint"
                done += f", {compacted.expired_requests:,} requests dropped, {report.removed_files:,} files removed"
                print(visible(f"{_now()} Run {name!r}: {done}."), flush=True)
    return {name: describe(error) for name, error in outcomes.items() if isinstance(error, Exception)}


def _now() -> str:
    return datetime.now().astimezone().isoformat(" ", "seconds")
