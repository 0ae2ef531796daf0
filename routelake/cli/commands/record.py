"""`routelake record`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from routelake import validation
from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.options.model import DeviceOption, Dtype, DtypeOption, ModelName, load_model, load_tokenizer
from routelake.cli.output.terminal import console, note, progress_of, visible
from routelake.lake.lake import Lake
from routelake.rollouts.prompts import read_prompts


class Engine(StrEnum):
    GENERATE = "generate"
    CONTINUOUS = "continuous"


def record(
    lake: LakeUrl,
    run: RunName,
    model: ModelName,
    prompts: Annotated[
        Path, typer.Option(help="Text, JSON Lines, CSV, Parquet or a folder of Parquet. Other columns become labels.")
    ],
    samples: Annotated[int, typer.Option(min=1, help="Rollouts for each prompt.")] = 1,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    dtype: DtypeOption = Dtype.AUTO,
    engine: Annotated[Engine, typer.Option(help="How transformers samples.")] = Engine.GENERATE,
    device: DeviceOption = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences sampled at once.")] = 16,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1.0,
    seed: int | None = None,
    step: Annotated[int, typer.Option(min=0, help="The training step to store.")] = 0,
    policy_version: Annotated[int | None, typer.Option(min=0, help="The policy version to store.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    prompt_column: Annotated[str | None, typer.Option(help="The column that holds the prompts.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The prompts' encoding, if not Unicode.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only this many prompts, from the start.")] = None,
) -> None:
    """Sample rollouts from a transformers MoE, and record their routing."""
    # What can fail quickly fails before the model loads.
    loaded = read_prompts(prompts, prompt_column, encoding, limit)
    validation.text("--run", run)
    opened = Lake(lake)
    opened.runs()

    from routelake.rollouts.sampling import Sampling, open_run, record_rollouts

    network, tokenizer = load_model(model, dtype, device), load_tokenizer(model)
    sampling = Sampling(samples, max_new_tokens, temperature, top_p, batch_size, seed, step, policy_version, chat)
    target = open_run(opened, run, network, model, loaded, note)
    with progress_of("Sampling tokens", len(loaded) * samples * max_new_tokens) as report:
        request_ids = record_rollouts(target, network, tokenizer, loaded, sampling, report, engine is Engine.CONTINUOUS)
    console().print(visible(f"Recorded {len(request_ids)} requests into run {run!r} of {opened.url}."))
