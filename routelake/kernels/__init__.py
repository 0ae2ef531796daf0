"""Triton kernels, each beside its PyTorch reference. Internal: use them through `routelake.capture`."""

from collections.abc import Callable
from dataclasses import dataclass

from routelake.kernels import blocks, finish, step


@dataclass(frozen=True)
class Kernels:
    scatter_step: Callable[..., None]
    gather_spans: Callable[..., None]
    clear_blocks: Callable[..., None]
    copy_blocks: Callable[..., None]


TRITON = Kernels(step.scatter_step, finish.gather_spans, blocks.clear_blocks, blocks.copy_blocks)
REFERENCE = Kernels(
    step.scatter_step_reference,
    finish.gather_spans_reference,
    blocks.clear_blocks_reference,
    blocks.copy_blocks_reference,
)
