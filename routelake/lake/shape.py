"""The dimensions of a model's routing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from routelake.errors import InputError
from routelake.validation import whole_number

MAX_EXPERTS = 2**15  # so that every id fits the signed 16-bit tensors that trainers use


@dataclass(frozen=True, init=False)
class ModelShape:
    """`num_layers` counts dense layers too; `moe_layers` names the routed ones, and defaults to all."""

    num_layers: int
    num_experts: int
    top_k: int
    moe_layers: tuple[int, ...]

    def __init__(self, num_layers: int, num_experts: int, top_k: int, moe_layers: Iterable[int] | None = None) -> None:
        num_layers = whole_number("num_layers", num_layers, 1, 2**15)
        num_experts = whole_number("num_experts", num_experts, 1, MAX_EXPERTS)
        top_k = whole_number("top_k", top_k, 1, num_experts)
        named = range(num_layers) if moe_layers is None else moe_layers
        layers = tuple(whole_number("a layer in moe_layers", layer, 0, num_layers - 1) for layer in named)
        if not layers or layers != tuple(sorted(set(layers))):
            raise InputError(f"moe_layers must name at least one layer, in rising order, not {list(layers)}")
        object.__setattr__(self, "num_layers", num_layers)
        object.__setattr__(self, "num_experts", num_experts)
        object.__setattr__(self, "top_k", top_k)
        object.__setattr__(self, "moe_layers", layers)

    @property
    def num_moe_layers(self) -> int:
        return len(self.moe_layers)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds an expert id."""
        return np.dtype(np.uint8 if self.num_experts <= 256 else np.uint16)

    def __str__(self) -> str:
        dense = sorted(set(range(self.num_layers)) - set(self.moe_layers))
        note = f" (dense: {', '.join(map(str, dense))})" if dense else ""
        return f"{self.num_layers} layers{note}, {self.num_experts} experts, top-{self.top_k}"
