"""`routelake gc`."""

from typing import Annotated

import typer

from routelake.cli.options.every_run import raise_failures
from routelake.cli.options.lake import DryRun, LakeUrl, OptionalRun
from routelake.cli.output.terminal import note, visible
from routelake.lake.internal import gc_each_run
from routelake.lake.lake import Lake


def gc(
    lake: LakeUrl,
    run: OptionalRun = None,
    grace: Annotated[float, typer.Option(min=0, help="Seconds for which a file must have been out of use.")] = 3600,
    dry_run: DryRun = False,
) -> None:
    """Remove our own files that nothing refers to any more."""
    opened = Lake(lake)
    report, failures = gc_each_run(opened, run, grace, dry_run)
    if not report.files and not failures and run is None and not opened.runs():
        note(f"There are no runs in {opened.url}.")
    for key in report.files if dry_run else ():
        print(visible(key))
    print(f"{'Would remove' if dry_run else 'Removed'} {len(report.files):,} files, {report.nbytes:,} bytes.")
    raise_failures(failures)
