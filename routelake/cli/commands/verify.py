"""`routelake verify`."""

from routelake.cli.options.lake import LakeUrl, OptionalRun, chosen_runs
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import visible
from routelake.errors import FormatError
from routelake.lake.internal import verify_with


def verify(lake: LakeUrl, run: OptionalRun = None, ray: RayAddress = None) -> None:
    """Read every live file, and check its checksums and the rollups. Exits with 1 on damage."""
    runs, damaged = chosen_runs(lake, run), 0
    with joined(ray) as run_tasks:
        for each in runs:
            report = verify_with(each, run_tasks)
            print(visible(f"Run {each.name!r}: {report.files:,} files checked, {len(report.problems):,} damaged."))
            for problem in report.problems:
                print(visible(f"  {problem.message}"))
                for request_id in problem.request_ids:
                    print(visible(f"    it holds request {request_id!r}"))
            damaged += len(report.problems)
    if damaged:
        raise FormatError(f"damaged or missing files: {damaged:,}")
