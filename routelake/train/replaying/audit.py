"""Measuring the gap between a rollout engine and a trainer, with and without replay."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from routelake.errors import InputError
from routelake.lake.format.segment import runs_of
from routelake.lake.write.writer import Writer
from routelake.train.data.batch import NO_TARGET, Batch
from routelake.train.replaying.replay import replay
from routelake.train.replaying.report import ReplayReport, compare

_ROWS_AT_ONCE = 1024  # of logits, in float32


@dataclass(frozen=True)
class Gap:
    """Sums over tokens, with r = p_train / p_rollout."""

    tokens: int = 0  # sampled ones whose rollout log-probability is known
    k3: float = 0.0  # r - 1 - ln r
    extreme: int = 0  # tokens with max(r, 1 / r) above the threshold
    routing: ReplayReport = field(default_factory=lambda: ReplayReport(0, 0, {}))  # used against recorded

    def __add__(self, other: "Gap") -> "Gap":
        return Gap(*(getattr(self, name) + getattr(other, name) for name in vars(self)))


def audit_batch(model: Any, batch: Batch, threshold: float, writer: Writer | None = None) -> tuple[Gap, Gap]:
    """The gap without and with replay, for a batch padded on the right. `writer` gets the pass without."""
    _check_token_ids(batch, model.get_input_embeddings().weight.shape[0])
    batch = batch.to(model.device)
    native_logprobs, native = _forward(model, replace(batch, valid=torch.zeros_like(batch.valid)))
    replayed_logprobs, _ = _forward(model, batch)
    recorded, valid = batch.experts.flatten(0, 1), batch.valid.flatten()
    if writer is not None:
        _store(writer, batch.to("cpu"), native.cpu(), native_logprobs.cpu())
    # `replay` has raised unless the experts got the recorded ids, so that pass differs nowhere.
    agreeing = ReplayReport(int(valid.sum()), 0, dict.fromkeys(batch.layers, 0))
    return (
        _gap(batch, native_logprobs, threshold, compare(native.flatten(0, 1), recorded, valid, batch.layers)),
        _gap(batch, replayed_logprobs, threshold, agreeing),
    )


def _check_token_ids(batch: Batch, vocab_size: int) -> None:
    outside = (batch.input_ids < 0) | (batch.input_ids >= vocab_size)
    if outside.any():
        row, position = outside.nonzero()[0].tolist()
        token = int(batch.input_ids[row, position])
        cause = "was stored without token ids" if token < 0 else f"has token {token}, and the model has {vocab_size}"
        raise InputError(f"request {batch.request_ids[row]!r} {cause}")


@torch.no_grad()
def _forward(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability of each position's next token [B, S], and the routers' own choices [B, S, L, K]."""
    with replay(model, batch) as state:
        logits = model(**batch.model_inputs()).logits.flatten(0, 1)
    following = batch.input_ids.roll(-1, 1).reshape(-1, 1)
    parts = zip(logits.split(_ROWS_AT_ONCE), torch.split(following, _ROWS_AT_ONCE), strict=True)
    logprobs = torch.cat([rows.log_softmax(1, dtype=torch.float32).gather(1, tokens) for rows, tokens in parts])
    return logprobs.view(batch.input_ids.shape), state.native_experts


def _gap(batch: Batch, logprobs: torch.Tensor, threshold: float, routing: ReplayReport) -> Gap:
    known = (batch.targets != NO_TARGET) & batch.target_logprobs.isfinite()
    log_ratio = (logprobs - batch.target_logprobs)[known].cpu().double()
    extreme = log_ratio.abs() > np.log(threshold)
    return Gap(len(log_ratio), float((log_ratio.expm1() - log_ratio).sum()), int(extreme.sum()), routing)


def _store(writer: Writer, batch: Batch, experts: torch.Tensor, logprobs: torch.Tensor) -> None:
    """A segment for each turn, so that the same tokens count as sampled."""
    for row, (request_id, length) in enumerate(zip(batch.request_ids, batch.lengths, strict=True)):
        own_logprobs = np.concatenate([[np.nan], logprobs[row, : length - 1]])
        turns = list(runs_of(batch.sampled[row, :length].numpy()))
        if not turns or turns[-1][1] < length:
            turns.append((length, length))
        start = 0
        for prompt_tokens, stop in turns:
            writer.append(
                request_id,
                batch.input_ids[row, :stop],
                experts[row, start:stop],
                start=start,
                prompt_tokens=prompt_tokens,
                logprobs=own_logprobs[:stop],
                step=batch.steps[row],
                group=batch.groups[row],
                labels=batch.labels[row],
                final=stop == length,
            )
            start = stop
