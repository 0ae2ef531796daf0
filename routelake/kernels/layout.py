"""The device table: one row of 64-bit words per KV slot.

Letters: L MoE layers, K top-k, E experts, W words per layer, C = L * W + 2 columns.

| columns  | content |
|----------|---------|
| 0..L*W-1 | each layer's ids in 8- or 16-bit lanes from the low bits, as the lake stores them; spare lanes are 0 |
| L*W      | the tag, (position + 1) << 32 | token id; 0 in an empty KV slot |
| L*W + 1  | the epoch in which the row was written, which gives its age and its policy version |
"""

from dataclasses import dataclass
from functools import cached_property

import torch

# All ones is never a routing, whatever E is: it repeats an id or sets a spare lane.
BAD_WORD = -1

# The first word of the control tensor.
RECORD = 0
SUSPEND = 1  # only mark the step's KV slots as empty, since their rows no longer match their KV
IGNORE = 2  # touch nothing


@dataclass(frozen=True)
class Layout:
    num_layers: int
    num_experts: int
    top_k: int

    @cached_property
    def lane_bits(self) -> int:
        return 8 if self.num_experts <= 256 else 16

    @cached_property
    def lanes(self) -> int:
        return 64 // self.lane_bits

    @cached_property
    def words_per_layer(self) -> int:
        return -(-self.top_k // self.lanes)

    @cached_property
    def tag_column(self) -> int:
        return self.num_layers * self.words_per_layer

    @cached_property
    def num_columns(self) -> int:
        return self.tag_column + 2

    @cached_property
    def count_words(self) -> int:
        """The 64-bit words taken by int32 counts [L, E]."""
        return -(-self.num_layers * self.num_experts // 2)

    def new_table(self, num_slots: int, device: torch.device | str, *, pinned: bool = False) -> torch.Tensor:
        return torch.zeros((num_slots, self.num_columns), dtype=torch.int64, device=device, pin_memory=pinned)


def new_control(device: torch.device | str) -> torch.Tensor:
    """What a captured graph reads afresh at each replay: the mode, and the epoch."""
    return torch.tensor([RECORD, 0], dtype=torch.int64, device=device)
