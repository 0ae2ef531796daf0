"""Find a transformers model's MoE layers and the dimensions of its routing."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from routelake.errors import InputError
from routelake.lake.shape import ModelShape

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_KS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_IDS_PARAMETER = re.compile(r"index|indices|_idx|_ids|selected_experts")


@dataclass(frozen=True)
class MoeLayer:
    number: int  # among all the decoder's layers, dense ones included
    block: nn.Module  # holds the router and the experts
    experts: nn.Module
    ids_parameter: str  # the second parameter of `experts.forward`, which takes the ids [tokens, top-k]

    def ids(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The expert ids among the arguments of a call to `experts`."""
        return args[1] if len(args) > 1 else kwargs.get(self.ids_parameter)


def moe_layers(model: nn.Module) -> list[MoeLayer]:
    """The text decoder's MoE layers. Refuses, by name, a model whose expert ids cannot be seen."""
    found = []
    for number, layer in enumerate(_decoder_layers(model)):
        blocks = [block for block in layer.modules() if isinstance(getattr(block, "experts", None), nn.Module)]
        if len(blocks) > 1:
            raise _refusal(model, f"layer {number} has {len(blocks)} sets of experts")
        for block in blocks:
            experts = block.get_submodule("experts")
            parameters = list(inspect.signature(type(experts).forward).parameters)
            if len(parameters) < 3 or not _IDS_PARAMETER.search(parameters[2]):
                raise _refusal(model, f"its {type(experts).__name__} is not called with expert ids")
            found.append(MoeLayer(number, block, experts, parameters[2]))
    if not found:
        raise _refusal(model, "no layer has an `experts` module, so it is dense or routes in a way of its own")
    return found


def model_shape(model: nn.Module) -> ModelShape:
    """The shape of a transformers model's routing, for `Lake.create_run`."""
    layers = moe_layers(model)
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]
    declared = _first_integer([config], _EXPERT_COUNTS)
    sizes = set()
    for layer in layers:
        local = _first_integer([layer.experts], _EXPERT_COUNTS) or declared
        if local and declared and local < declared:
            raise _refusal(model, f"expert parallelism renumbers its experts ({local} of {declared} are on this rank)")
        # LongCat's router also chooses among experts that compute nothing, and only it counts them.
        num_experts = _first_integer(layer.block.children(), ["n_routed_experts"]) or local
        sizes.add((num_experts, _first_integer([*layer.block.children(), layer.block, config], _TOP_KS)))
    if len(sizes) > 1:
        raise _refusal(model, "its layers differ in their number of experts or their top-k")
    num_experts, top_k = sizes.pop()
    if num_experts is None or top_k is None:
        raise _refusal(model, "neither its modules nor its config give the number of experts and the top-k")
    return ModelShape(len(_decoder_layers(model)), num_experts, top_k, [layer.number for layer in layers])


def ranks_slots(model: nn.Module) -> bool:
    """Whether every router puts its best expert in slot 0, its second in slot 1, and so on.

    Runs the model on two tokens, to see whether the ids that reach the experts come from a sorted `topk`.
    """
    layers, watcher, verdicts = moe_layers(model), _LastTopK(), []

    def judge(layer: MoeLayer) -> Callable[..., None]:
        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            ids, ranked = layer.ids(args, kwargs), watcher.sorted_ids
            verdicts.append(ranked is not None and ranked.flatten().tolist() == ids.flatten().tolist())
            watcher.sorted_ids = None

        return hook

    modes = {module: module.training for module in model.modules()}
    handles = [layer.experts.register_forward_pre_hook(judge(layer), with_kwargs=True) for layer in layers]
    try:
        model.eval()  # or dropout would draw from the caller's random numbers
        with torch.no_grad(), watcher:
            model(input_ids=torch.tensor([[1, 2]], device=next(model.parameters()).device), use_cache=False)
    finally:
        for handle in handles:
            handle.remove()
        for module, training in modes.items():
            module.training = training
    return len(verdicts) == len(layers) and all(verdicts)


class _LastTopK(TorchFunctionMode):
    sorted_ids: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            options = dict(zip(("input", "k", "dim", "largest", "sorted"), args, strict=False)) | (kwargs or {})
            self.sorted_ids = result[1] if options.get("sorted", True) and options.get("largest", True) else None
        return result


def _decoder_layers(model: Any) -> nn.ModuleList:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_decoder") or not hasattr(model, "config"):
        raise _refusal(model, "it is not a transformers model")
    if getattr(model.config, "is_encoder_decoder", False):
        raise _refusal(model, "it is an encoder-decoder")
    decoder = model.get_decoder()  # type: ignore[operator]
    decoder = getattr(decoder, "model", decoder)  # Llama 4 names itself as its decoder
    stacks = [child for child in decoder.children() if isinstance(child, nn.ModuleList)]
    if not stacks:
        raise _refusal(model, "its decoder has no list of layers")
    return max(stacks, key=len)


def _first_integer(owners: Iterable[object], names: Iterable[str]) -> int | None:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _refusal(model: object, why: str) -> InputError:
    return InputError(f"cannot capture the routing of {type(model).__name__}: {why}")
