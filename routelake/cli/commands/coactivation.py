"""`routelake coactivation`."""

from routelake.cli.options import scans
from routelake.cli.options.filters import StepRange
from routelake.cli.options.lake import Attempt, LakeUrl, RunName
from routelake.cli.options.ray import RayAddress
from routelake.cli.output.query_results import Format
from routelake.lake.lake import Lake
from routelake.query.scans import coactivation_scan


def coactivation(
    lake: LakeUrl,
    run: RunName,
    layer: scans.Layer = None,
    steps: StepRange = None,
    phase: scans.Phase = None,
    label: scans.Labels = None,
    output_format: scans.OutputFormat = Format.TABLE,
    ray: RayAddress = None,
    attempt: Attempt = None,
) -> None:
    """How often two experts are chosen for the same token: the SQL macro of this name, here or on Ray."""
    scan = coactivation_scan(run, scans.macro_filters(layer, steps, phase, label))
    scans.print_scan(scan, [Lake(lake).run(run, attempt=attempt)], ray, output_format)
