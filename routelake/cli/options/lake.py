"""Arguments that several commands share."""

from typing import Annotated

import typer

from routelake.errors import NotFoundError
from routelake.lake.lake import Lake
from routelake.lake.run import Run

LakeUrl = Annotated[str, typer.Argument(metavar="LAKE", help="A folder, s3://bucket/prefix, or any fsspec URL.")]
RunName = Annotated[str, typer.Option("--run", help="The run's name.")]
OptionalRun = Annotated[str | None, typer.Option("--run", help="This run alone. The default is every run.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]


def chosen_runs(lake: str, run: str | None) -> list[Run]:
    opened = Lake(lake)
    runs = opened.runs() if run is None else [opened.run(run)]
    if not runs:
        raise NotFoundError(f"there are no runs in {opened.url}")
    return runs
