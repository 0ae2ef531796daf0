"""`routelake export`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from routelake.cli.options.filters import parse_labels, step_ranges
from routelake.cli.options.lake import Attempt, LakeUrl, RunName
from routelake.cli.output.query_results import one_line_errors
from routelake.cli.output.terminal import console, note, progress_bar, visible
from routelake.errors import ConflictError, InputError
from routelake.export.expert_load import export_load
from routelake.export.plain_parquet import write_tables
from routelake.export.requests import Layout, Selection, select, write_fastdeploy, write_npz
from routelake.ingest.files.listing import check_local
from routelake.lake.lake import Lake
from routelake.query.computed_load import LoadFilter


class Format(StrEnum):
    NPZ = "npz"
    PARQUET = "parquet"
    FASTDEPLOY_FUSED = "fastdeploy-fused"
    FASTDEPLOY_FLAT = "fastdeploy-flat"
    FASTDEPLOY_LAYERS = "fastdeploy-layers"
    SGLANG = "sglang"
    EPLB = "eplb"


class Dtype(StrEnum):
    UINT8 = "uint8"
    UINT16 = "uint16"
    INT32 = "int32"


_LAYOUTS: dict[Format, Layout] = {
    Format.FASTDEPLOY_FUSED: "fused",
    Format.FASTDEPLOY_FLAT: "flat",
    Format.FASTDEPLOY_LAYERS: "layers",
}


def export(
    lake: LakeUrl,
    run: RunName,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write; for Parquet and FastDeploy, the folder.")
    ],
    output_format: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.NPZ,
    steps: Annotated[str | None, typer.Option(help="Only these steps, as in 3 or 0-9,20 or 100-.")] = None,
    request: Annotated[list[str] | None, typer.Option(help="Only this request id. May be repeated.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Only the requests whose id starts with this.")] = None,
    max_model_len: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 24, help="FastDeploy: rows in each file. The default is the longest request's."),
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="FastDeploy: the ids' type, if not the narrowest.")] = None,
    phase: Annotated[str | None, typer.Option(help="Load and Parquet: only prompt or response tokens.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="Load and Parquet: only this NAME=VALUE. May be repeated.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Load and Parquet: only what this source wrote.")] = None,
    policy_version: Annotated[int | None, typer.Option(help="Load and Parquet: only this policy version.")] = None,
    since: Annotated[
        str | None, typer.Option(help="Load and Parquet: from this time on, as in '2026-03-01 14:00Z'.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Load and Parquet: up to this time.")] = None,
    episode: Annotated[list[str] | None, typer.Option(help="Routing: only this episode. May be repeated.")] = None,
    attempt: Attempt = None,
) -> None:
    """Write a run's routing, or its expert load (sglang, eplb), as files that other programs read."""
    if output_format not in _LAYOUTS and (max_model_len or dtype):
        raise InputError("--max-model-len and --dtype belong to the fastdeploy formats")
    check_local("--output", output)
    ranges = step_ranges(steps)
    load = LoadFilter(ranges, request or (), prefix, phase, parse_labels(label), source, policy_version, since, until)
    if output_format in (Format.SGLANG, Format.EPLB):
        if episode:
            raise InputError("--episode belongs to the formats that hold routing")
        with one_line_errors():
            opened = Lake(lake).run(run, attempt=attempt)
            num_tokens, shape = export_load(opened, load, output, output_format is Format.SGLANG)
        console().print(visible(f"Exported the load of {num_tokens:,} tokens, as {shape}, to {output}."))
        return
    if output_format is not Format.PARQUET and load != LoadFilter(ranges, request or (), prefix):
        raise InputError(
            "--phase, --label, --source, --policy-version, --since and --until belong to sglang, eplb and parquet"
        )
    selection = select(Lake(lake).run(run, attempt=attempt), request or (), prefix, ranges, episode or ())
    _export_requests(selection, load, output, output_format, max_model_len, dtype)


def _export_requests(
    selection: Selection,
    wanted: LoadFilter,
    output: Path,
    output_format: Format,
    max_model_len: int | None,
    dtype: Dtype | None,
) -> None:
    requests, renamed = selection.requests, {}
    if len(requests):
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task("Requests", total=len(requests)))
            if output_format is Format.NPZ:
                write_npz(selection, output, advance)
            elif output_format is Format.PARQUET:
                requests = write_tables(selection, wanted, output, advance)
            else:
                renamed = write_fastdeploy(selection, output, _LAYOUTS[output_format], max_model_len, dtype, advance)
        console().print(visible(f"Exported {len(requests):,} requests to {output}."))
    for request_id, name in renamed.items():
        note(f"The id {request_id!r} cannot name a file, so that request is written as {name}")
    if incomplete := requests["complete"].to_pylist().count(False):
        note(f"{incomplete:,} of them are not complete: a turn has not arrived.")
    if selection.conflicts:
        raise ConflictError(
            f"{len(selection.conflicts):,} requests were left out because their segments disagree on the tokens, "
            f"the first being {selection.conflicts[0]!r}"
        )
