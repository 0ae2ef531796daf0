"""What a trainer gets: tokens and routing as tensors of one layout.

Letters: B rows (1 when packed), S positions in a row, L layers, K top-k.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from routelake.errors import InputError
from routelake.lake.shape import ModelShape

NO_TARGET = -100  # what torch's cross entropy ignores
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Batch:
    """Made by `collate`, the dataset and the follower."""

    input_ids: torch.Tensor  # [B, S] int64; -1 where the lake does not know the token
    attention_mask: torch.Tensor | None  # [B, S] int64; None when packed, where a mask would join the sequences
    position_ids: torch.Tensor  # [B, S] int64, within the request
    padding_mask: torch.Tensor  # [B, S] bool, true on padding
    experts: torch.Tensor  # [B, S, L, K] int8 up to 128 experts, else int16; filler where not valid
    valid: torch.Tensor  # [B, S] bool
    sampled: torch.Tensor  # [B, S] bool
    logprobs: torch.Tensor  # [B, S] float32, each token's own; NaN where unknown
    policy_version: torch.Tensor  # [B, S] int64; -1 where unknown
    targets: torch.Tensor  # [B, S] int64: the next token where the policy sampled it, else NO_TARGET
    target_logprobs: torch.Tensor  # [B, S] float32; 0 without a target, NaN where unknown
    cu_seqlens: torch.Tensor | None  # [requests + 1] int32 when packed, with padding, over all context-parallel ranks
    max_seqlen: int  # the longest sequence, counted like `cu_seqlens`
    shape: ModelShape
    layers: tuple[int, ...]  # the model's number for each layer in `experts`
    gaps: Mapping[str, int]  # by request id, the first position here that has no routing and is not the last token

    # One entry for each request.
    request_ids: tuple[str, ...]
    lengths: tuple[int, ...]  # after truncation, without padding, over all context-parallel ranks
    steps: tuple[int | None, ...]
    groups: tuple[str | None, ...]
    labels: tuple[Mapping[str, str], ...]
    annotations: tuple[Mapping[str, float], ...]

    def __repr__(self) -> str:
        return f"Batch({len(self.request_ids)} requests, experts {list(self.experts.shape)} on {self.experts.device})"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch on another device. No tensor changes its width."""
        place = torch.device(device)
        return self._map(lambda tensor: tensor.to(place, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """What a DataLoader with `pin_memory=True` calls."""
        return self._map(torch.Tensor.pin_memory)

    def model_inputs(self) -> dict[str, Any]:
        """Keywords for a transformers model. Inside `replay` they suit every family, packed and with images too."""
        if self.input_ids.is_cpu and (self.input_ids < 0).any():
            raise InputError("the lake has no token ids for some of this batch: give the model your own")
        return {
            "input_ids": self.input_ids,
            "attention_mask": self.attention_mask,
            "position_ids": self.position_ids,
            "use_cache": False,
            **self._boundaries(self.input_ids.device),
        }

    def _boundaries(self, device: torch.device) -> dict[str, Any]:
        """Where packed sequences end, as transformers takes it. A context-parallel rank holds no whole sequence."""
        if self.cu_seqlens is None or len(self.lengths) < 2 or self.cu_seqlens[-1] != self.valid.shape[1]:
            return {}
        ends = self.cu_seqlens.to(device)
        sequence = torch.repeat_interleave(ends.diff(), output_size=self.valid.shape[1])[None].int()
        return dict(zip(BOUNDARIES, (ends, ends, self.max_seqlen, self.max_seqlen, sequence), strict=True))

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        tensors: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)
        }
        return replace(self, **tensors)


def check_batch(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise InputError(f"the batch must come from routelake.train.collate, not be a {type(batch).__name__}")
    return batch
