"""Arguments that several commands share."""

from typing import Annotated

import typer

LakeUrl = Annotated[str, typer.Argument(metavar="LAKE", help="A folder, s3://bucket/prefix, or any fsspec URL.")]
RunName = Annotated[str, typer.Option("--run", help="The run's name.")]
OptionalRun = Annotated[str | None, typer.Option("--run", help="This run alone. The default is every run.")]
Attempt = Annotated[int | None, typer.Option(help="As this attempt left it. The default is the newest.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]
