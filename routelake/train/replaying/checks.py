"""Whether a batch is the one for this model and this forward pass."""

from typing import Any

import torch

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.train.data.batch import Batch


def check_shape(shape: ModelShape, batch: Batch) -> None:
    recorded = batch.shape
    sizes = {(each.num_layers, each.num_experts, each.top_k) for each in (shape, recorded)}
    if len(sizes) > 1 or not set(shape.moe_layers) <= set(recorded.moe_layers):
        raise InputError(f"the model has {shape}, but the routing was recorded for {recorded}")
    if absent := sorted(set(shape.moe_layers) - set(batch.layers)):
        raise InputError(f"the batch has no routing for the model's layer {absent[0]}: it has {list(batch.layers)}")
    expected = (*batch.valid.shape, len(batch.layers), shape.top_k)
    if batch.experts.shape != expected or batch.input_ids.shape != batch.valid.shape:
        raise InputError(
            f"the batch's tensors do not fit each other: input_ids {list(batch.input_ids.shape)}, "
            f"valid {list(batch.valid.shape)}, experts {list(batch.experts.shape)}"
        )


def check_input(ids: Any, embeddings: Any, batch: Batch) -> None:
    """What a forward pass is given must be the batch's tokens."""
    given = ids if ids is not None else embeddings
    if isinstance(given, torch.Tensor) and given.shape[:2] != batch.valid.shape:
        raise InputError(f"the model's input has shape {list(given.shape[:2])}, but {described(batch)}")
    if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
        _check_tokens(ids, batch)


def described(batch: Batch) -> str:
    return f"the batch has routing for {list(batch.valid.shape)}"


def _check_tokens(ids: torch.Tensor, batch: Batch) -> None:
    """It waits for the device, unless the ids are the batch's own tensor."""
    if ids is batch.input_ids:
        return
    recorded = batch.input_ids.to(ids.device)
    differs = (ids != recorded) & (recorded >= 0) & ~batch.padding_mask.to(ids.device)
    if differs.any():
        row, column = differs.nonzero()[0].tolist()
        request = row
        if batch.cu_seqlens is not None:
            num_ranks = int(batch.cu_seqlens[-1]) // ids.shape[1]
            request = int((batch.cu_seqlens[1:] <= column * num_ranks).sum())
        raise InputError(
            f"request {batch.request_ids[request]!r}, position {int(batch.position_ids[row, column])}: the model was "
            f"given token {int(ids[row, column])}, but the routing was recorded for {int(recorded[row, column])}"
        )
