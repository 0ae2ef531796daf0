"""How far a trainer's own routing is from the recorded one.

Letters: T tokens, L layers, K top-k.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ReplayReport:
    """Counts over the valid positions. Experts are compared as sets, whatever their slots."""

    tokens: int
    differing_tokens: int  # those for which any layer would have chosen otherwise
    differing_by_layer: Mapping[int, int]

    @property
    def token_share(self) -> float:
        return self.differing_tokens / max(self.tokens, 1)

    @property
    def router_share(self) -> float:
        """The share of all (token, layer) pairs."""
        return sum(self.differing_by_layer.values()) / max(self.tokens * len(self.differing_by_layer), 1)

    def __add__(self, other: "ReplayReport") -> "ReplayReport":
        ours, theirs = self.differing_by_layer, other.differing_by_layer
        return ReplayReport(
            self.tokens + other.tokens,
            self.differing_tokens + other.differing_tokens,
            {layer: ours.get(layer, 0) + theirs.get(layer, 0) for layer in sorted({*ours, *theirs})},
        )


def compare(native: torch.Tensor, recorded: torch.Tensor, valid: torch.Tensor, layers: Sequence[int]) -> ReplayReport:
    """`native` and `recorded` are [T, L, K], and `valid` is [T]. It waits for the device once."""
    found = native == recorded[:, :, :1]
    for slot in range(1, recorded.shape[2]):
        found |= native == recorded[:, :, slot, None]
    differs = ~found.all(2) & valid[:, None]
    tokens, differing, *by_layer = torch.cat([valid.sum()[None], differs.any(1).sum()[None], differs.sum(0)]).tolist()
    return ReplayReport(tokens, differing, dict(zip(layers, by_layer, strict=True)))
