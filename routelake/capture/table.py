"""The device table of rows by KV slot, and the moves that mirror an engine's KV blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from routelake import kernels
from routelake.capture.staging import Uploader
from routelake.kernels.launch import HAS_TRITON
from routelake.kernels.layout import Layout, new_control
from routelake.lake.errors import InputError, needs_extra

Blocks = Sequence[int] | NDArray[Any]


def kernels_for(device: torch.device) -> kernels.Kernels:
    if device.type == "cpu":
        return kernels.REFERENCE
    if device.type != "cuda":
        raise InputError(f"the recorder runs on a CUDA device or the CPU, not on {device}")
    if not HAS_TRITON:
        with needs_extra("triton"):
            import triton  # noqa: F401
    return kernels.TRITON


class Table:
    def __init__(
        self, layout: Layout, num_blocks: int, page_size: int, num_host_blocks: int, device: torch.device
    ) -> None:
        self.layout, self.page_size, self.device = layout, page_size, device
        self.kernels = kernels_for(device)
        self.rows = layout.new_table(num_blocks * page_size, device)
        self.host_rows = layout.new_table(num_host_blocks * page_size, "cpu", pinned=device.type == "cuda")
        self.control = new_control(device)
        self.uploader = Uploader(device)
        self.clear([-1])  # touches nothing, but compiles the kernels before the engine is serving
        self.copy(self.rows, [-1], self.host_rows if num_host_blocks else self.rows, [-2])

    def clear(self, blocks: Blocks) -> None:
        self.kernels.clear_blocks(self.device, self.rows, self.page_size, self.uploader.share(blocks))

    def clear_all(self) -> None:
        self.rows[:, self.layout.tag_column].zero_()
        if len(self.host_rows):  # through the stream, behind any swap that is still queued
            blocks = self.uploader.share(np.arange(len(self.host_rows) // self.page_size))
            self.kernels.clear_blocks(self.device, self.host_rows, self.page_size, blocks)

    def copy(self, source: torch.Tensor, sources: Blocks, target: torch.Tensor, targets: Blocks) -> None:
        if len(sources) != len(targets):
            raise InputError(f"{len(sources)} source blocks were given for {len(targets)} targets")
        written = set(targets)
        if len(sources) > 1 and (len(written) < len(targets) or (source is target and written & set(sources))):
            for read, write in zip(sources, targets, strict=True):  # they depend on each other, so go in order
                self.copy(source, [read], target, [write])
        else:
            pairs = self.uploader.share([*sources, *targets])
            self.kernels.copy_blocks(self.device, source, target, self.page_size, pairs)

    def grow(self, num_blocks: int) -> None:
        """Only for an engine that captures no CUDA graph of a step: such a graph keeps the old address."""
        with torch.inference_mode(False):
            rows = self.layout.new_table(num_blocks * self.page_size, self.device)
            rows[: len(self.rows)] = self.rows
        self.rows = rows
