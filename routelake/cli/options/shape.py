"""The options that give a run's shape, for the commands that store an engine's routing."""

from typing import Annotated

import typer

from routelake.errors import InputError
from routelake.ingest.runs import open_run
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape

Model = Annotated[
    str | None,
    typer.Option("--model", help="A name on Hugging Face, a folder or a config.json. A run that exists needs none."),
]
Layers = Annotated[int | None, typer.Option(min=1, help="In place of --model: all layers, dense ones included.")]
Experts = Annotated[int | None, typer.Option(min=1, help="In place of --model: routed experts in a layer.")]
TopK = Annotated[int | None, typer.Option(min=1, help="In place of --model: experts chosen for a token.")]
DenseLayers = Annotated[str | None, typer.Option(help="With --layers: the layers without experts, as in 0,1,2.")]
OnlyLastTurn = Annotated[
    bool, typer.Option("--only-last-turn", help="Of FastDeploy's rollout ids, keep only each rollout's last turn.")
]
HostCache = Annotated[
    bool, typer.Option("--host-cache", help="SGLang has its hierarchical cache on, so cached rows need proof.")
]
MaxBytes = Annotated[
    int | None, typer.Option(min=1, help="The largest reply to take. The default fits a million tokens.")
]


def run_with_shape(
    lake: str,
    run: str,
    model: str | None,
    layers: int | None,
    experts: int | None,
    top_k: int | None,
    dense: str | None,
) -> Run:
    remedy = "give --model, or --layers, --experts and --top-k"
    if not (layers or experts or top_k or dense):
        return open_run(lake, run, model, remedy)
    if model or not (layers and experts and top_k):
        raise InputError(f"{remedy}: {'not both' if model else 'the three go together'}")
    named = [part.strip() for part in dense.split(",")] if dense else []
    if not all(part.isascii() and part.isdigit() and int(part[:18]) < layers for part in named):
        raise InputError(f"--dense-layers takes layer numbers from 0 to {layers - 1}, as in 0,1,2, not {dense!r}")
    shape = ModelShape(layers, experts, top_k)
    routed = sorted(set(shape.moe_layers) - set(map(int, named)))
    return open_run(lake, run, ModelShape(layers, experts, top_k, routed), remedy)
