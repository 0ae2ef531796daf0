"""`routelake verify`."""

from functools import partial

from routelake.cli.options.every_run import ChosenRuns
from routelake.cli.options.lake import LakeUrl, OptionalRun
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import visible
from routelake.errors import FormatError
from routelake.lake.internal import TaskRunner, verify_with
from routelake.lake.run import Run


def verify(lake: LakeUrl, run: OptionalRun = None, ray: RayAddress = None) -> None:
    """Read every live file, and check its checksums and the rollups. Exits with 1 on damage."""
    runs = ChosenRuns(lake, run)
    with joined(ray) as run_tasks:
        runs.apply(partial(_verify, run_tasks))


def _verify(run_tasks: TaskRunner, run: Run) -> None:
    report = verify_with(run, run_tasks)
    print(visible(f"Run {run.name!r}: {report.files:,} files checked, {len(report.problems):,} damaged."))
    for problem in report.problems:
        print(visible(f"  {problem.message}"))
        for request_id in problem.request_ids:
            print(visible(f"    it holds request {request_id!r}"))
    if report.problems:
        raise FormatError(f"damaged or missing files: {len(report.problems):,}")
