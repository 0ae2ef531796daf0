"""Comparing a model's own routing with the recorded one, and changing nothing.

Letters: B rows, S positions, T = B x S tokens, L layers, K top-k.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from routelake.errors import InputError
from routelake.models.layers import unwrap
from routelake.models.patches import Wrapper, wrapped
from routelake.models.taps import tapped
from routelake.train.data.batch import Batch, check_batch
from routelake.train.replaying.checks import check_input, check_shape, described
from routelake.train.replaying.report import ReplayReport, compare
from routelake.train.replaying.sites import find_sites
from routelake.train.torch_internals import in_backward, never_compiled


@contextmanager
def measure(model: nn.Module, batch: Batch) -> Iterator["Measurement"]:
    """Like `replay`, but the model routes by itself, and its inputs and outputs stay as they are."""
    state = Measurement(model, check_batch(batch))
    with state._active():
        yield state


class Measurement:
    """Made by `measure`. It describes the block's last forward pass."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        inner = unwrap(model)
        self._found, self._batch = find_sites(inner), batch
        check_shape(self._found.shape, batch)
        self._entrances = [inner.get_submodule(name) for name in self._found.entrances]
        self._layers = self._found.shape.moe_layers
        self._native: dict[int, torch.Tensor] = {}
        self._inside = False

    @property
    def native_experts(self) -> torch.Tensor:
        """[B, S, L, K]: what the model's routers chose."""
        if idle := [layer for layer in self._layers if layer not in self._native]:
            raise InputError(f"layer {idle[0]} chose no experts inside the measure block")
        device, dtype = self._native[self._layers[0]].device, self._batch.experts.dtype
        chosen = [self._native[layer].reshape(-1, self._batch.shape.top_k) for layer in self._layers]
        native = torch.stack([ids.to(device, dtype) for ids in chosen], 1)
        return native.view(*self._batch.valid.shape, *native.shape[1:])

    def report(self) -> ReplayReport:
        """How often the model chose otherwise than the rollout. Only this call waits for the device."""
        native, batch = self.native_experts.flatten(0, 1), self._batch
        recorded, valid = (each.flatten(0, 1).to(native.device) for each in (batch.experts, batch.valid))
        if self._layers != batch.layers:
            recorded = recorded[:, [batch.layers.index(layer) for layer in self._layers]]
        return compare(native, recorded, valid, self._layers)

    @contextmanager
    def _active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(tapped([site.moe for site in self._found.sites if site.moe], self._note))
            for module in self._entrances:
                stack.enter_context(wrapped(module, "forward", self._forward))
            yield

    def _forward(self, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._inside
        if not outer:
            self._check(kwargs.get("input_ids", args[0] if args else None), kwargs.get("inputs_embeds"))
        self._inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._inside = outer

    @never_compiled
    def _check(self, ids: Any, embeddings: Any) -> None:
        if not in_backward():
            check_input(ids, embeddings, self._batch)
            self._native.clear()

    @never_compiled
    def _note(self, layer: int, ids: torch.Tensor) -> None:
        """A checkpoint must see the same operations when it recomputes, so nothing is done to the ids here."""
        if in_backward():
            return
        if ids.numel() != self._batch.valid.numel() * self._batch.shape.top_k:
            num_tokens = ids.numel() // self._batch.shape.top_k
            raise InputError(f"layer {layer} routes {num_tokens} tokens, but {described(self._batch)}")
        self._native[layer] = ids
