"""`routelake compare`."""

from enum import StrEnum
from typing import Annotated

import typer

from routelake.cli.options import scans
from routelake.cli.options.filters import StepRange
from routelake.cli.options.lake import Attempt, LakeUrl, RunName
from routelake.cli.options.ray import RayAddress
from routelake.cli.output.query_results import Format
from routelake.lake.lake import Lake
from routelake.query.scans import comparison_scan


class Per(StrEnum):
    LAYER = "layer"
    POSITION = "position"
    REQUEST = "request"


def compare(
    lake: LakeUrl,
    run: RunName,
    other: Annotated[str, typer.Option(help="The run to compare with, over the same request ids.")],
    per: Annotated[Per, typer.Option(help="What each row of the result is.")] = Per.LAYER,
    layer: scans.Layer = None,
    steps: StepRange = None,
    phase: scans.Phase = None,
    label: scans.Labels = None,
    output_format: scans.OutputFormat = Format.TABLE,
    ray: RayAddress = None,
    attempt: Attempt = None,
    other_attempt: Annotated[
        int | None, typer.Option(help="The other run as this attempt left it. It may be the same run.")
    ] = None,
) -> None:
    """Compare two runs' experts for the same tokens, as sets: the SQL macros compare_*, here or on Ray."""
    filters = scans.macro_filters(layer, steps, phase, label)
    runs = [Lake(lake).run(run, attempt=attempt), Lake(lake).run(other, attempt=other_attempt)]
    scans.print_scan(comparison_scan(run, other, per.value, filters), runs, ray, output_format)
