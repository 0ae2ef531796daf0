"""The dimensions of a loaded transformers model's routing."""

from typing import Any

import torch
from torch import nn

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.models.layers import MoeLayer, decoder_layers, moe_layers, refusal, unwrap
from routelake.models.taps import LastTopK, tapped


def model_shape(model: nn.Module) -> ModelShape:
    """The shape of a transformers model's routing, for `Lake.create_run`."""
    return shape_of(model, moe_layers(model))


def shape_of(model: nn.Module, layers: list[MoeLayer]) -> ModelShape:
    sizes = {(layer.num_experts, layer.top_k) for layer in layers}
    if len(sizes) > 1:
        raise refusal(unwrap(model), "its layers differ in their number of experts or their top-k")
    return ModelShape(len(decoder_layers(unwrap(model))), *sizes.pop(), [layer.number for layer in layers])


def layers_to_record(model: nn.Module, shape: ModelShape) -> list[MoeLayer]:
    """The layers whose routing goes into a run of this shape, which may count hash layers or leave them out."""
    layers = [each for each in moe_layers(model, hashed=True) if not each.hashed or each.number in shape.moe_layers]
    if not layers or shape_of(model, layers) != shape:
        raise InputError(f"the model has {model_shape(model)}, but the run has {shape}")
    return layers


def ranks_slots(model: nn.Module) -> bool:
    """Whether every router puts its best expert in slot 0, its second in slot 1, and so on.

    Runs the model on two tokens, to see whether the ids that it chooses come from a sorted `topk`.
    """
    layers, verdicts = moe_layers(model), []
    watcher = LastTopK(layers[0].top_k)

    def judge(layer: int, ids: Any) -> None:
        ranked, watcher.ids = watcher.ids if watcher.best_first else None, None
        verdicts.append(ranked is not None and ranked.flatten().tolist() == ids.flatten().tolist())

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()  # or dropout would draw from the caller's random numbers
        with torch.no_grad(), tapped(layers, judge), watcher:
            model(input_ids=torch.tensor([[1, 2]], device=next(model.parameters()).device), use_cache=False)
    finally:
        for module, training in modes.items():
            module.training = training
    return len(verdicts) == len(layers) and all(verdicts)
