"""FastDeploy's local store directory. Its files hold no token ids, and are padded with -1 to the model's length.

per layer   {id}/layer_{i}.pdtensor   [rows, K], where i counts the MoE layers from 0
fused       {id}/{id}.pdtensor        [MoE layers, rows, K]
flat        {id}.pdtensor             the same
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.ingest.engines.fastdeploy import signed
from routelake.ingest.files import pdtensor
from routelake.lake.shape import ModelShape

SUFFIX = ".pdtensor"
LAYER_FILE = re.compile(r"layer_([0-9]+)\.pdtensor")


def read_request(path: Path, shape: ModelShape, max_bytes: int) -> tuple[str, NDArray[Any]]:
    """The id and the rows [rows, MoE layers, K] in a fused file, or in a folder of per-layer files."""
    if path.is_dir():
        request_id, layers = path.resolve().name if path.name in ("", "..") else path.name, _layers(path, shape)
        table = [_load(file, (shape.top_k,), shape, max_bytes // len(layers)) for file in layers]
        if len(lengths := [len(layer) for layer in table]) != lengths.count(lengths[0]):
            odd = min(lengths, key=lengths.count)
            raise InputError(
                f"{layers[lengths.index(odd)].name} has {odd} rows of routing, "
                f"but other layers have {max(lengths, key=lengths.count)}"
            )
        rows = np.stack(table, axis=1)
    else:
        request_id = path.name.removesuffix(SUFFIX)
        rows = _load(path, (shape.num_moe_layers, shape.top_k), shape, max_bytes)
    if not len(rows):
        raise InputError("it holds only the fill value, so the engine captured no routing")
    return request_id, rows


def _layers(folder: Path, shape: ModelShape) -> list[Path]:
    found = {int(match[1]): file for file in folder.iterdir() if (match := LAYER_FILE.fullmatch(file.name))}
    expected = range(shape.num_moe_layers)
    if odd := sorted(set(expected) ^ set(found)):
        raise InputError(
            f"layer_{odd[0]}{SUFFIX} is {'one too many' if odd[0] in found else 'missing'}: "
            f"the run has {shape}, so the files are numbered 0 to {expected[-1]}"
        )
    return [found[index] for index in expected]


def _load(file: Path, row_shape: tuple[int, ...], shape: ModelShape, max_bytes: int) -> NDArray[Any]:
    """A file's rows, first, without the padding."""
    try:
        if (size := file.stat().st_size) > max_bytes:
            raise InputError(f"it has {size:,} bytes, past the limit of {max_bytes:,}, which --max-bytes sets")
        stored = pdtensor.loads(file.read_bytes())
        rows = stored.swapaxes(0, 1) if stored.ndim == 3 else stored
        if rows.shape[1:] != row_shape:
            expected = ", ".join(map(str, (*row_shape[:-1], "rows", shape.top_k)))
            raise InputError(f"it holds {list(stored.shape)}, but {shape} needs [{expected}]")
    except InputError as error:
        raise InputError(f"{file.name}: {error}" if len(row_shape) == 1 else str(error)) from None
    used = stored != np.array(-1).astype(stored.dtype)
    filled = np.flatnonzero((used.any(axis=0) if used.ndim == 3 else used).any(axis=1))
    return signed(rows[: filled[-1] + 1 if len(filled) else 0], shape)
