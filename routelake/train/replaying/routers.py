"""Where a transformers model chooses its experts, and how to make that choice for it.

Letters: T tokens, E experts, K top-k.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from routelake.lake.shape import ModelShape
from routelake.models.moe import MoeLayer, model_shape, moe_layers

# Where transformers' layers and torch's CheckpointWrapper keep the function that checkpoints them.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")

_WRAPPED = ("module", "_fsdp_wrapped_module", "_orig_mod")
_ROUTER_CLASS = re.compile("Router|Gate$|Gating$")
_MASKED_FILL = (torch.masked_fill, torch.Tensor.masked_fill)
_TOP_K = (torch.topk, torch.Tensor.topk)
_MAX = (torch.max, torch.Tensor.max)


@dataclass(frozen=True, eq=False)
class Site:
    layer: MoeLayer
    router: nn.Module  # the choice is made in its forward: the router, or the block if that routes by itself
    enclosing: tuple[nn.Module, ...]  # the modules from the decoder's layer down to the router


@dataclass(frozen=True)
class Routers:
    shape: ModelShape
    sites: tuple[Site, ...]
    decoder_name: str
    stack: nn.Module
    stacked: tuple[nn.Module, ...]  # what `stack` held when the routers were found


_FOUND: WeakKeyDictionary[nn.Module, Routers] = WeakKeyDictionary()


def unwrap(model: Any) -> Any:
    """The transformers model inside DDP, FSDP or torch.compile."""
    for name in _WRAPPED if isinstance(model, nn.Module) else ():
        if name in model._modules:
            return unwrap(model._modules[name])
    return model


def find_routers(model: nn.Module) -> Routers:
    """Walking a model's modules takes about as long as replay may add to a step, so the result is kept."""
    known = _FOUND.get(model) if isinstance(model, nn.Module) else None
    if known is not None and known.stacked == tuple(known.stack.children()):
        return known
    layers = moe_layers(model)
    paths = {module: name.split(".") for name, module in model.named_modules()}
    first = paths[layers[0].block]
    depth = max(n for n in range(len(first)) if isinstance(_at(model, first[:n]), nn.ModuleList))
    sites = []
    for layer in layers:
        named = (
            module
            for module in layer.block.modules()
            if _ROUTER_CLASS.search(type(module).__name__) and module is not layer.block
        )
        router = next(named, layer.block)
        path = paths[router]
        sites.append(Site(layer, router, tuple(_at(model, path[:n]) for n in range(depth + 1, len(path) + 1))))
    stack = _at(model, first[:depth])
    found = Routers(model_shape(model), tuple(sites), ".".join(first[: depth - 1]), stack, tuple(stack.children()))
    _FOUND[model] = found
    return found


def _at(model: nn.Module, path: list[str]) -> nn.Module:
    return model.get_submodule(".".join(path))


class Forcing(TorchFunctionMode):
    """Answers a router's choice of K among E with the recorded ids. All else, the gate weights too, stays its own."""

    def __init__(self, recorded: torch.Tensor, valid: torch.Tensor, num_experts: int) -> None:
        """`recorded` is [T, K] and `valid` [T, 1]."""
        super().__init__()
        self._recorded, self._valid, self._num_experts = recorded, valid, num_experts
        self.native: torch.Tensor | None = None  # [T, K], as narrow as `recorded`
        self.forced: torch.Tensor | None = None  # [T, K]
        self.num_rows: int | None = None  # how many tokens the router had
        self._unmasked: tuple[torch.Tensor, torch.Tensor] | None = None  # the last masked_fill's result, and its input

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TOP_K:
            call = dict(zip(("input", "k", "dim", "largest", "sorted"), args, strict=False)) | kwargs
            scores = call.pop("input")
            # A group-limited router's other calls are over groups, or over the experts within each.
            if call["k"] == self._recorded.shape[1] and call.get("dim", -1) in (1, -1) and self._fits(scores):
                native = torch.topk(scores.detach(), **call).indices
                self._place(scores.device)
                self.native = native.to(self._recorded.dtype)
                self.forced = torch.where(self._valid, self._recorded, native)
                if self._unmasked and self._unmasked[0] is scores:  # an expert of a masked group keeps its true score
                    scores = self._unmasked[1]
                return torch.return_types.topk((scores.gather(1, self.forced), self.forced))
        result = func(*args, **kwargs)
        if func in _MASKED_FILL and args and args[0].shape == result.shape:
            self._unmasked = result, args[0]
        return result

    def _fits(self, scores: torch.Tensor) -> bool:
        if scores.dim() != 2 or scores.shape[1] != self._num_experts:
            return False
        self.num_rows = len(scores)
        return self.num_rows == len(self._recorded)

    def _place(self, device: torch.device) -> None:
        if self._recorded.device != device:  # the model is spread over several devices
            self._recorded, self._valid = self._recorded.to(device), self._valid.to(device)


class SparseMixerForcing(Forcing):
    """PhiMoE fills one slot after another: it masks the experts far below the best, and takes one by `max`.

    In training that `max` is over noisy scores, and is the only one without `keepdim`. The recorded expert is taken
    out of the mask, or it would get no weight.
    """

    def __init__(self, recorded: torch.Tensor, valid: torch.Tensor, num_experts: int, training: bool) -> None:
        super().__init__(recorded, valid, num_experts)
        self._training = training
        self._slots: list[torch.Tensor] = []
        self._num_masks = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, top_k = kwargs or {}, self._recorded.shape[1]
        if func in _MASKED_FILL and self._num_masks < top_k and self._fits(args[0]):
            self._place(args[0].device)
            if not self._num_masks:
                self.native = args[0].detach().topk(top_k).indices.to(self._recorded.dtype)
            recorded = self._recorded[:, self._num_masks, None].long()
            args = (args[0], args[1].scatter(1, recorded, args[1].gather(1, recorded) & ~self._valid), *args[2:])
            self._num_masks += 1
        result = func(*args, **kwargs)
        chooses = func in _MAX and "dim" in kwargs and kwargs.get("keepdim", False) != self._training
        if chooses and len(self._slots) < top_k and self._fits(args[0]):
            self._place(args[0].device)
            slot = torch.where(self._valid, self._recorded[:, len(self._slots), None], result.indices.view(-1, 1))
            self._slots.append(slot)
            if len(self._slots) == top_k and self.native is not None:
                self.forced = torch.cat(self._slots, 1)
            return torch.return_types.max((result.values, slot.view_as(result.indices)))
        return result


def forcing_for(router: nn.Module, recorded: torch.Tensor, valid: torch.Tensor, num_experts: int) -> Forcing:
    if type(router).__name__.startswith("Phimoe"):
        return SparseMixerForcing(recorded, valid, num_experts, router.training)
    return Forcing(recorded, valid, num_experts)
