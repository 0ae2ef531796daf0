"""`routelake coactivation`."""

from routelake.cli import scanning
from routelake.cli.answers import Format
from routelake.cli.arguments import LakeUrl, RunName
from routelake.cli.filters import StepRange
from routelake.cli.spread import RayAddress
from routelake.lake.lake import Lake
from routelake.query.scans import coactivation_scan


def coactivation(
    lake: LakeUrl,
    run: RunName,
    layer: scanning.Layer = None,
    steps: StepRange = None,
    phase: scanning.Phase = None,
    label: scanning.Labels = None,
    output_format: scanning.OutputFormat = Format.TABLE,
    ray: RayAddress = None,
) -> None:
    """How often two experts are chosen for the same token: the SQL macro of this name, here or on Ray."""
    scan = coactivation_scan(run, scanning.macro_filters(layer, steps, phase, label))
    scanning.print_scan(scan, [Lake(lake).run(run)], ray, output_format)
