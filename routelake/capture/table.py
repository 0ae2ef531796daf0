"""The device table of rows by KV slot, and the moves that mirror an engine's KV blocks."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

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


class Pool:
    """Blocks of rows, and for each block the first epoch whose rows belong to its present owner."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self.first_epochs: dict[int, int] = {}


class Table:
    """Every row carries the epoch in which it was written.

    A new epoch begins, in stream order, whenever blocks may be given up or the policy version changes. So allocating
    a block needs no launch: it only notes on the host that the block's rows from earlier epochs are stale.
    """

    def __init__(
        self, layout: Layout, num_blocks: int, page_size: int, num_host_blocks: int, device: torch.device
    ) -> None:
        self.layout, self.page_size, self.device = layout, page_size, device
        self.kernels = kernels_for(device)
        self.blocks = Pool(layout.new_table(num_blocks * page_size, device))
        self.host_blocks = Pool(layout.new_table(num_host_blocks * page_size, "cpu", pinned=device.type == "cuda"))
        self.control = new_control(device)
        self.uploader = Uploader(device)
        self.epoch = self._cleared_at = 0
        self.versions = [(0, -1)]  # (first epoch, policy version); the worker reads it, and it only grows
        # This touches nothing, but compiles the kernel before the engine is serving.
        self.kernels.copy_blocks(device, self.rows, self.rows, page_size, self.uploader.vector([-1, -1]))

    @property
    def rows(self) -> torch.Tensor:
        return self.blocks.rows

    def begin_epoch(self) -> None:
        self.epoch += 1
        self.control[1].fill_(self.epoch)

    def set_version(self, version: int) -> None:
        if version != self.versions[-1][1]:
            self.begin_epoch()
            self.versions.append((self.epoch, version))

    def allocate(self, blocks: Blocks) -> None:
        first_epochs, epoch = self.blocks.first_epochs, self.epoch
        for block in as_list(blocks):
            first_epochs[block] = epoch

    def first_epochs(self, pool: Pool, blocks: Sequence[int]) -> list[int]:
        return list(map(pool.first_epochs.get, blocks, repeat(self._cleared_at)))

    def clear(self) -> None:
        self.begin_epoch()
        self._cleared_at = self.epoch
        self.blocks.first_epochs.clear()
        self.host_blocks.first_epochs.clear()

    def copy(self, source: Pool, source_blocks: Blocks, target: Pool, target_blocks: Blocks) -> None:
        sources, targets = as_list(source_blocks), as_list(target_blocks)
        if len(sources) != len(targets):
            raise InputError(f"{len(sources)} source blocks were given for {len(targets)} targets")
        written = set(targets)
        if len(sources) > 1 and (len(written) < len(targets) or (source is target and written & set(sources))):
            for read, write in zip(sources, targets, strict=True):  # they depend on each other, so go in order
                self.copy(source, [read], target, [write])
        elif sources:
            pairs = self.uploader.vector([*sources, *targets])
            self.kernels.copy_blocks(self.device, source.rows, target.rows, self.page_size, pairs)
            target.first_epochs.update(zip(targets, self.first_epochs(source, sources), strict=True))
            self.begin_epoch()  # the source blocks may be free now

    def grow(self, num_blocks: int) -> None:
        """Only for an engine that captures no CUDA graph of a step: such a graph keeps the old address."""
        with torch.inference_mode(False):
            rows = self.layout.new_table(num_blocks * self.page_size, self.device)
            rows[: len(self.rows)] = self.rows
        self.blocks.rows = rows


def as_list(blocks: Any) -> Any:
    return blocks if type(blocks) is list else blocks.tolist() if hasattr(blocks, "tolist") else list(blocks)
