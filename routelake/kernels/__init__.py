"""Triton kernels, each beside its PyTorch reference. Internal: use them through `routelake.capture`."""

from collections.abc import Callable
from dataclasses import dataclass

from routelake.kernels import blocks, finish, step


@dataclass(frozen=True)
class Kernels:
    scatter_step: Callable[..., None]
    span_gatherer: type[finish.SpanGatherer]
    copy_blocks: Callable[..., None]


TRITON = Kernels(step.scatter_step, finish.SpanGatherer, blocks.copy_blocks)
REFERENCE = Kernels(
    step.scatter_step_reference,
    finish.ReferenceSpanGatherer,
    blocks.copy_blocks_reference,
)
