"""What a read returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.lake.shape import ModelShape


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Routing:
    """One request, or the part of it that was asked for. Row i is the forward pass whose input is token `start` + i."""

    request_id: str
    token_ids: NDArray[np.int64]  # [N]; -1 where unknown
    experts: NDArray[Any]  # [N, layers, K], uint8 or uint16; filler where not valid
    valid: NDArray[np.bool_]  # [N]
    sampled: NDArray[np.bool_]  # [N]; `phase` as a mask
    logprobs: NDArray[np.float32]  # [N]; NaN where unknown
    policy_version: NDArray[np.int64]  # [N]; -1 where unknown
    complete: bool
    shape: ModelShape
    layers: tuple[int, ...]  # the model's number for each layer in `experts`
    start: int
    num_tokens: int  # of the whole request
    step: int | None
    group: str | None
    labels: Mapping[str, str]
    annotations: Mapping[str, float]
    finish_reason: str | None
    attempt: int = 0  # of its last segment
    parent: str | None = None
    episode: str | None = None

    @property
    def phase(self) -> NDArray[np.str_]:
        """[N]: "response" where the policy sampled the token, else "prompt"."""
        return np.where(self.sampled, "response", "prompt")

    def __repr__(self) -> str:
        return (
            f"Routing({self.request_id!r}, positions {self.start}:{self.start + len(self.valid)}, "
            f"experts {list(self.experts.shape)}, {self.valid.sum()} valid, complete={self.complete})"
        )


def filler(positions: NDArray[np.integer[Any]], layers: Sequence[int], shape: ModelShape) -> NDArray[Any]:
    """Ids [positions, layers, K] for rows without routing: distinct within a row, and spread over the experts."""
    row_numbers = (positions[:, None].astype(np.int64) + np.array(layers, np.int64)) % shape.num_experts
    return _filler_rows(shape.num_experts, shape.top_k, shape.dtype)[row_numbers]


@lru_cache(8)
def _filler_rows(num_experts: int, top_k: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return (np.arange(num_experts * top_k) % num_experts).astype(dtype).reshape(num_experts, top_k)
