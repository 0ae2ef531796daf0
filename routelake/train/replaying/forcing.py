"""Making a router's choice of experts for it.

Letters: T tokens, E experts, K top-k.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from routelake.models.taps import TOP_K
from routelake.train.replaying.rebinding import call_rebound, can_rebind

_MASKED_FILL = (torch.masked_fill, torch.Tensor.masked_fill)
_MAX = (torch.max, torch.Tensor.max)
_WATCHED = frozenset((*TOP_K, *_MASKED_FILL))


class Forcing(TorchFunctionMode):
    """Answers a router's choice of K among E with the recorded ids. All else, the gate weights too, stays its own."""

    num_dims = 2  # of the scores

    def __init__(self, recorded: torch.Tensor, valid: torch.Tensor, num_experts: int) -> None:
        """`recorded` is [T, K] and `valid` [T, 1]."""
        self.recorded, self.valid, self._num_experts = recorded, valid, num_experts
        self.size = recorded.shape
        self.native: torch.Tensor | None = None  # [T, K], as narrow as `recorded`
        self.forced: torch.Tensor | None = None  # [T, K]
        self.num_rows: int | None = None  # how many tokens the router had
        self._unmasked: tuple[torch.Tensor, torch.Tensor] | None = None  # the last masked_fill's result, and its input

    def run(self, route: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the router's method."""
        if type(self) is Forcing and can_rebind(route):
            return call_rebound(self.__torch_function__, route, args, kwargs)
        with self:
            return route(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func not in _WATCHED:
            return result
        scores = args[0] if args else (kwargs or {})["input"]
        if func in _MASKED_FILL:
            if scores.shape == result.shape:
                self._unmasked = result, scores
            return result
        # A group-limited router's other calls are over groups, or over the experts within each.
        native, (_, top_k) = result[1], self.size
        shape = native.shape
        if shape[-1] != top_k or shape[:-1] != scores.shape[:-1] or not self._fits(scores):
            return result
        self._place(native.device)
        if self.num_dims > 2:
            native = native.flatten(0, -2)
        self.forced = ids = torch.where(self.valid, self.recorded, native)
        self.native = native if native.dtype is self.recorded.dtype else native.to(self.recorded.dtype)
        if self._unmasked and self._unmasked[0] is scores:  # an expert of a masked group keeps its true score
            scores = self._unmasked[1]
        if self.num_dims > 2:
            ids = ids.view(shape)
        return torch.return_types.topk((torch.gather(scores, -1, ids), ids))

    def _fits(self, scores: torch.Tensor) -> bool:
        *rows, num_experts = scores.shape
        if len(rows) + 1 != self.num_dims or num_experts != self._num_experts:
            return False
        self.num_rows = math.prod(rows)
        return self.num_rows == self.size[0]

    def _place(self, device: torch.device) -> None:
        if self.recorded.device != device:  # the model is spread over several devices
            self.recorded, self.valid = self.recorded.to(device), self.valid.to(device)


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
        kwargs, top_k = kwargs or {}, self.recorded.shape[1]
        if func in _MASKED_FILL and self._num_masks < top_k and self._fits(args[0]):
            self._place(args[0].device)
            if not self._num_masks:
                self.native = args[0].detach().topk(top_k).indices.to(self.recorded.dtype)
            recorded = self.recorded[:, self._num_masks, None].long()
            args = (args[0], args[1].scatter(1, recorded, args[1].gather(1, recorded) & ~self.valid), *args[2:])
            self._num_masks += 1
        result = func(*args, **kwargs)
        chooses = func in _MAX and "dim" in kwargs and kwargs.get("keepdim", False) != self._training
        if chooses and len(self._slots) < top_k and self._fits(args[0]):
            self._place(args[0].device)
            slot = torch.where(self.valid, self.recorded[:, len(self._slots), None], result.indices.view(-1, 1))
            self._slots.append(slot)
            if len(self._slots) == top_k and self.native is not None:
                self.forced = torch.cat(self._slots, 1)
            return torch.return_types.max((result.values, slot.view_as(result.indices)))
        return result


class UnflattenedForcing(Forcing):
    """Zaya's scores are [rows, positions, E]."""

    num_dims = 3


class ProductKeyForcing(Forcing):
    """Doge sorts two sets of keys, adds the scores of every pair, and takes the top-k of those sums.

    Left unsorted, the sums stand in the order of their experts.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in TOP_K and (keys := args[0]).dim() == 3:
            return torch.return_types.topk((keys, torch.arange(keys.shape[2], device=keys.device).expand_as(keys)))
        return super().__torch_function__(func, types, args, kwargs)


def forcing_for(router: nn.Module, recorded: torch.Tensor, valid: torch.Tensor, num_experts: int) -> Forcing:
    name = type(router).__name__
    if "Phimoe" in name:
        return SparseMixerForcing(recorded, valid, num_experts, router.training)
    if "Doge" in name:
        return ProductKeyForcing(recorded, valid, router.num_keys**2)  # type: ignore[arg-type, operator]
    return (UnflattenedForcing if "Zaya" in name else Forcing)(recorded, valid, num_experts)
