"""`routelake upgrade`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import DryRun, LakeUrl, RunName
from routelake.cli.output.terminal import visible
from routelake.errors import InputError
from routelake.lake.lake import Lake


def upgrade(
    lake: LakeUrl,
    run: RunName,
    share_prefixes: Annotated[
        bool, typer.Option("--share-prefixes", help="From now on, store rows once that several requests hold.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Move a run to format version 2, for rewinds, branches and metrics. Release 0.1.0 cannot use it afterwards."""
    target = Lake(lake).run(run)
    if dry_run and target.format_version == 1:
        print(visible(f"Would upgrade run {run!r} to format version 2."))
    elif not dry_run and target.upgrade(share_prefixes=share_prefixes):
        print(visible(f"Upgraded run {run!r} to format version 2."))
    elif share_prefixes and not (now := Lake(lake).run(run)).share_prefixes:
        raise InputError(
            f"run {run!r} has format version {now.format_version} already, and does not share prefixes: "
            "that can be turned on only when a run is created or upgraded"
        )
    else:
        print(visible(f"Run {run!r} has format version {target.format_version} already."))
