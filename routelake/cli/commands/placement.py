"""`routelake placement`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from routelake.cli.options import scans
from routelake.cli.options.filters import parse_labels, step_ranges
from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.output.query_results import one_line_errors
from routelake.cli.output.terminal import console, note, print_table, visible
from routelake.export.expert_load import check_suffix, export_placement
from routelake.ingest.files.listing import check_local
from routelake.lake.internal import snapshot_of
from routelake.lake.lake import Lake
from routelake.query.computed_load import LoadFilter
from routelake.query.connection import connect_snapshots
from routelake.query.placement import Placement, plan_placement


def placement(
    lake: LakeUrl,
    run: RunName,
    ranks: Annotated[int, typer.Option(help="The GPUs that share a layer's experts.")],
    slots: Annotated[
        int | None, typer.Option(help="A layer's slots on all ranks. Those beyond its experts hold replicas.")
    ] = None,
    steps: Annotated[str | None, typer.Option(help="Fit to these steps, as in 0-99. Others judge the fit.")] = None,
    test_steps: Annotated[str | None, typer.Option(help="Judge on these steps, and do not fit to them.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="SGLang's map, as .json or .pt. vLLM cannot load one.")
    ] = None,
    phase: scans.Phase = None,
    label: scans.Labels = None,
    source: Annotated[str | None, typer.Option(help="Only what this source wrote.")] = None,
    since: Annotated[str | None, typer.Option(help="From this time on, as in '2026-03-01 14:00Z'.")] = None,
    until: Annotated[str | None, typer.Option(help="Up to this time.")] = None,
) -> None:
    """Choose which rank holds which experts, report the gain on load that it was not fitted to, and write the map."""
    if output:
        check_local("--output", output)
        check_suffix(output, for_sglang=True)
    wanted = LoadFilter(
        step_ranges(steps), phase=phase, labels=parse_labels(label), source=source, since=since, until=until
    )
    judged = step_ranges(test_steps, "--test-steps")
    snapshot = snapshot_of(Lake(lake).run(run))
    with one_line_errors(), connect_snapshots([snapshot]) as connection:
        planned = plan_placement(connection, snapshot, ranks, slots, wanted, judged)
    _report(planned)
    if output:
        export_placement(planned, output)
        flags = f"--ep-size {ranks} --init-expert-location {shlex.quote(str(output))}"
        if spare := planned.slots - planned.shape.num_experts:
            flags += f" --ep-num-redundant-experts {spare}"
        console().print(visible(f"Wrote {output}. Start SGLang with: {flags}"), soft_wrap=True)


def _report(planned: Placement) -> None:
    console().print(
        f"Fitted {planned.shape.num_experts} experts in {planned.slots} slots on {planned.ranks} ranks "
        f"to {planned.fitted_to}.\nBalancedness on {planned.judged_on}, held out from the fit:"
    )
    rows = {"before (linear)": planned.before, "round robin": planned.round_robin, "after": planned.after}
    print_table(
        ["placement", "mean", "worst layer"],
        [(name, f"{layers.mean():.3f}", f"{layers.min():.3f}") for name, layers in rows.items()],
    )
    if planned.after.mean() < planned.before.mean():
        note("routelake: warning: this placement does worse than the default on the held-out load")
