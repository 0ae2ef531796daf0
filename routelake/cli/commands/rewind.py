"""`routelake rewind`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.output.terminal import visible
from routelake.lake.lake import Lake


def rewind(
    lake: LakeUrl,
    run: RunName,
    step: Annotated[int, typer.Option(help="The first step that the restarted job will do again.")],
) -> None:
    """Begin a new attempt, before a job restarts from a checkpoint. What it wrote from that step on is set aside."""
    attempt = Lake(lake).run(run).rewind(step)
    print(visible(f"Run {run!r} is at attempt {attempt}, from step {step} on."))
