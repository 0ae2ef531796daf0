"""The formats of `routelake export` that hold expert load."""

import json
from pathlib import Path

import numpy as np

from routelake.errors import InputError, needs_extra
from routelake.export.requests import replacing
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run
from routelake.query.placement import LoadFilter, computed_load


def export_load(run: Run, wanted: LoadFilter, output: Path, for_sglang: bool) -> tuple[int, list[int]]:
    """SGLang takes {"logical_count": [all layers, E]}, and EPLB's `rebalance_experts` a bare [MoE layers, E].

    Returns the number of tokens counted, and the shape that was written.
    """
    plain = ".json" if for_sglang else ".npy"
    if output.suffix not in (plain, ".pt"):
        raise InputError(f"--output must end in {plain} or .pt for this format, not {output.name!r}")
    if output.suffix == ".pt":
        with needs_extra("torch"):
            import torch
    load = computed_load(snapshot_of(run), wanted)
    num_tokens = load[0].sum() // run.shape.top_k
    if for_sglang:
        routed, load = load, np.zeros((run.shape.num_layers, run.shape.num_experts), np.int64)
        load[list(run.shape.moe_layers)] = routed
    with replacing(output) as file:
        if output.suffix == ".pt":
            tensor = torch.from_numpy(load)
            torch.save({"logical_count": tensor} if for_sglang else tensor, file)
        elif for_sglang:
            file.write(json.dumps({"logical_count": load.tolist()}).encode())
        else:
            np.save(file, load)
    return int(num_tokens), list(load.shape)
