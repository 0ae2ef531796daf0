"""Expert load and placements, as the engines' planners and loaders take them."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError, needs_extra
from routelake.export.requests import replacing
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run
from routelake.query.computed_load import LoadFilter, computed_load
from routelake.query.placement import Placement


def check_suffix(output: Path, for_sglang: bool) -> None:
    """SGLang goes by the suffix."""
    plain = ".json" if for_sglang else ".npy"
    if output.suffix not in (plain, ".pt"):
        raise InputError(f"--output must end in {plain} or .pt for this format, not {output.name!r}")
    if output.suffix == ".pt":
        with needs_extra("torch"):
            import torch  # noqa: F401


def export_load(run: Run, wanted: LoadFilter, output: Path, for_sglang: bool) -> tuple[int, list[int]]:
    """SGLang takes {"logical_count": [all layers, E]}, and EPLB's `rebalance_experts` a bare [MoE layers, E].

    Returns the number of tokens counted, and the shape that was written.
    """
    check_suffix(output, for_sglang)
    load = computed_load(snapshot_of(run), wanted)
    num_tokens = load[0].sum() // run.shape.top_k
    if for_sglang:
        routed, load = load, np.zeros((run.shape.num_layers, run.shape.num_experts), np.int64)
        load[list(run.shape.moe_layers)] = routed
    _write(output, load, "logical_count" if for_sglang else None)
    return int(num_tokens), list(load.shape)


def export_placement(placement: Placement, output: Path) -> None:
    """SGLang passes each key of the file to a function as an argument, so there must be no other."""
    _write(output, placement.physical_to_logical_map(), "physical_to_logical_map")


def _write(output: Path, array: NDArray[np.int64], key: str | None) -> None:
    with replacing(output) as file:
        if output.suffix == ".pt":
            import torch

            tensor = torch.from_numpy(array)
            torch.save({key: tensor} if key else tensor, file)
        elif key:
            file.write(json.dumps({key: array.tolist()}).encode())
        else:
            np.save(file, array)
