"""`routelake rewind`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import DryRun, LakeUrl, RunName
from routelake.cli.output.terminal import visible
from routelake.lake.internal import column, manifest_of, snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.validation import whole_number


def rewind(
    lake: LakeUrl,
    run: RunName,
    step: Annotated[int, typer.Option(help="The first step that the restarted job will do again.")],
    dry_run: DryRun = False,
) -> None:
    """Begin a new attempt, before a job restarts from a checkpoint. What it wrote from that step on is set aside."""
    target = Lake(lake).run(run)
    if dry_run:
        print(visible(_forecast(target, whole_number("step", step))))
    else:
        print(visible(f"Run {run!r} is at attempt {target.rewind(step)}, from step {step} on."))


def _forecast(run: Run, step: int) -> str:
    if run.format_version == 1:
        raise manifest_of(run).version.refuse("a rewind")
    snapshot = snapshot_of(run)
    segments = snapshot.merged.segments
    steps, total = column(segments, "step"), len(snapshot.merged.contiguous)
    count = len(segments["request_id"].filter(steps >= step).unique())
    what = f"steps {steps[steps >= step].min()} to {steps.max()}, in {count:,}" if count else "none"
    begin = f"Would begin attempt {snapshot.attempt + 1} of run {run.name!r} at step {step}"
    return f"{begin}, and set aside {what} of its {total:,} requests."
