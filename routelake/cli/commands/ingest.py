"""`routelake ingest`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from routelake.cli.options import shape
from routelake.cli.options.filters import parse_labels
from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.options.ray import RayAddress, joined
from routelake.cli.output.terminal import console, note, visible
from routelake.errors import InputError
from routelake.ingest.files.listing import list_items
from routelake.ingest.files.store_files import Options, Report, ingest_items
from routelake.ingest.prepared_append import UNCHECKED_TURN, Tags


class Format(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    FASTDEPLOY = "fastdeploy"


def ingest(
    lake: LakeUrl,
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="JSON, JSON Lines or streams (gzip too), folders, or FastDeploy's store."
        ),
    ],
    run: RunName,
    engine: Annotated[Format | None, typer.Option("--format", help="The default tells it from each reply.")] = None,
    model: shape.Model = None,
    layers: shape.Layers = None,
    experts: shape.Experts = None,
    top_k: shape.TopK = None,
    dense_layers: shape.DenseLayers = None,
    step: Annotated[int | None, typer.Option(min=0, help="The training step to store.")] = None,
    policy_version: Annotated[int | None, typer.Option(min=0, help="In place of the engine's weight version.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, for every request. May be repeated.")] = None,
    id_prefix: Annotated[str, typer.Option(help="Text to put before every request id.")] = "",
    only_last_turn: shape.OnlyLastTurn = False,
    max_bytes: shape.MaxBytes = None,
    host_cache: shape.HostCache = False,
    attempt: Annotated[
        int | None, typer.Option(min=0, help="The attempt to store into; the newest by default.")
    ] = None,
    ray: RayAddress = None,
) -> None:
    """Store the routing in saved vLLM, SGLang or FastDeploy replies, or in FastDeploy's store directory."""
    options = Options(
        engine=engine and engine.value,
        tags=Tags(step=step, attempt=attempt, policy_version=policy_version, labels=parse_labels(label)),
        id_prefix=id_prefix,
        only_last_turn=only_last_turn,
        max_bytes=max_bytes,
        host_cache=host_cache,
    )
    listing = list_items(paths)
    opened = shape.run_with_shape(lake, run, model, layers, experts, top_k, dense_layers)
    if listing.ignored:
        note(f"Left out {len(listing.ignored):,} files of other kinds, such as {listing.ignored[0]}")
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console(stderr=True)) as bar:
        advance = partial(bar.advance, bar.add_task("", total=sum(item.size for item in listing.items) or None))
        if ray is None:
            report = ingest_items(opened, listing.items, options, advance, lambda failure: note(str(failure)))
        else:
            with joined(ray):
                from routelake.cluster.ingest import ingest as ingest_on_ray

                report = Report()
                for size, part in ingest_on_ray(opened, listing.items, options):
                    report += part
                    advance(size)
                    for failure in part.failures:
                        note(str(failure))
    _print_report(report, run)


def _print_report(report: Report, run: str) -> None:
    summary = f"Stored {report.stored:,} sequences with {report.tokens:,} tokens in run {run!r}."
    if report.repeated:
        summary += f" {report.repeated:,} were there already."
    if report.superseded:
        summary += f" {report.superseded:,} earlier turns were dropped."
    console().print(visible(summary))
    if report.late_starts:
        note(
            f"{report.late_starts:,} of them have no rows for the start of their prompt. If the engine was not asked "
            "for a start offset, check the model's shape; to join turns, give each record a request_id."
        )
    for cause, num_rows in report.missing_rows.items():
        note(f"{cause.explain(num_rows)}.")
    if report.unchecked_turns:
        note(f"{report.unchecked_turns:,} of them are turns: {UNCHECKED_TURN}.")
    if report.failed:
        raise InputError(f"{report.failed:,} of the records failed, the first being {report.failures[0]}")
