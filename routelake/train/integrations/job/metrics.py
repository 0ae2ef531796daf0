"""What a training step says of its routing.

Letters: B rows, S positions, L layers, K top-k, E experts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.train.data.batch import Batch
from routelake.train.replaying.report import ReplayReport

PREFIX = "routelake/"
EXTREME_RATIO = 2.0
_IDS_AT_ONCE = 2**24  # they are widened to be counted


@dataclass
class Tally:
    """Sums on the host, so that it can be pickled. With r = p_train / p_rollout of a sampled token."""

    tokens: int = 0  # all but each sequence's last, which predicts nothing
    replayed_tokens: int = 0
    missing_tokens: int = 0
    missing_requests: int = 0  # those with any missing token
    sampled_tokens: int = 0  # whose rollout log-probability is known
    k3: float = 0.0  # r - 1 - ln r
    extreme_tokens: int = 0
    wait_seconds: float = 0.0
    routing: ReplayReport = field(default_factory=lambda: ReplayReport(0, 0, {}))
    load: dict[int, NDArray[np.int64]] = field(default_factory=dict)  # [E] by layer, of the rollouts

    def add_routing(self, batch: Batch, report: ReplayReport | None, replayed: bool) -> None:
        """Count a batch that the model has run on. It waits for the batch's device."""
        valid, real = batch.valid.flatten(), ~batch.padding_mask.flatten()
        ends = torch.from_numpy(np.cumsum(batch.lengths, dtype=np.int64)).to(real.device)
        needed = real & ~torch.isin(real.cumsum(0), ends)
        sums = needed.sum()[None], (needed & valid).sum()[None], _load(batch)
        tokens, recorded, *counts = torch.cat(sums).tolist()
        load = np.reshape(counts, (len(batch.layers), -1))
        self.tokens += tokens
        self.replayed_tokens += recorded if replayed else 0
        self.load = _summed(self.load, dict(zip(batch.layers, load, strict=True)))
        if report is not None:
            self.routing += report

    def add_logprobs(self, train: torch.Tensor, rollout: torch.Tensor, mask: torch.Tensor) -> None:
        """Three tensors of one shape. `mask` is set where the policy sampled the token."""
        rollout = rollout.to(train.device)
        known = mask.to(train.device).bool() & rollout.isfinite()
        log_ratio = torch.where(known, train.detach().double() - rollout.double(), 0)
        sums = known, log_ratio.expm1() - log_ratio, log_ratio.abs() > math.log(EXTREME_RATIO)
        tokens, k3, extreme = torch.stack([each.sum(dtype=torch.float64) for each in sums]).tolist()
        self.sampled_tokens += int(tokens)
        self.k3 += k3
        self.extreme_tokens += int(extreme)

    def __add__(self, other: "Tally") -> "Tally":
        names = [each.name for each in fields(self) if each.name != "load"]
        sums: dict[str, Any] = {name: getattr(self, name) + getattr(other, name) for name in names}
        return Tally(**sums, load=_summed(self.load, other.load))

    @staticmethod
    def of_workers(tallies: Iterable["Tally"]) -> "Tally":
        """The sum over processes that ran side by side, so that the step waited as long as the slowest."""
        tallies = list(tallies)
        return replace(sum(tallies, Tally()), wait_seconds=max((each.wait_seconds for each in tallies), default=0.0))

    def metrics(self) -> dict[str, float]:
        """For the trainer's logger. A figure with nothing behind it is left out."""
        figures: dict[str, float] = {}
        if self.tokens:
            figures["replayed_share"] = self.replayed_tokens / self.tokens
        if self.routing.tokens:
            figures["router_mismatch"] = self.routing.router_share
        if self.sampled_tokens:
            figures["k3_kl"] = self.k3 / self.sampled_tokens
            figures["extreme_share"] = self.extreme_tokens / self.sampled_tokens
        if loads := [load for load in self.load.values() if load.any()]:
            figures["max_vio"] = max(load.max() / load.mean() - 1 for load in loads)
        figures |= {name: getattr(self, name) for name in ("wait_seconds", "missing_requests", "missing_tokens")}
        return {PREFIX + name: float(value) for name, value in figures.items()}

    def layer_metrics(self) -> dict[str, float]:
        by_layer = self.routing.differing_by_layer if self.routing.tokens else {}
        return {f"{PREFIX}router_mismatch/{layer}": count / self.routing.tokens for layer, count in by_layer.items()}


def _load(batch: Batch) -> torch.Tensor:
    """[L x E]: how many valid positions each expert got."""
    experts, valid, num_experts = batch.experts.flatten(0, 1), batch.valid.flatten(), batch.shape.num_experts
    size = len(batch.layers) * num_experts
    offsets = torch.arange(1, size + 1, num_experts, dtype=torch.int32, device=experts.device)[:, None]
    counts = torch.zeros(size + 1, dtype=torch.int64, device=experts.device)  # the first bin takes the filler
    stride = max(_IDS_AT_ONCE // (len(batch.layers) * batch.shape.top_k), 1)
    for start in range(0, len(valid), stride):
        bins = (experts[start : start + stride] + offsets) * valid[start : start + stride, None, None]
        counts += torch.bincount(bins.flatten(), minlength=size + 1)
    return counts[1:]


def _summed(ours: dict[int, NDArray[np.int64]], theirs: dict[int, NDArray[np.int64]]) -> dict[int, NDArray[np.int64]]:
    return ours | {layer: load + ours.get(layer, 0) for layer, load in theirs.items()}
