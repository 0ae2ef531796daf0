"""The device table of rows by KV slot, and the moves that mirror an engine's KV blocks."""

from collections.abc import Sequence
from operator import index, itemgetter
from typing import Any

import torch
from numpy.typing import NDArray

from routelake import kernels
from routelake.capture.staging import Uploader
from routelake.errors import InputError, needs_extra
from routelake.kernels.launch import HAS_TRITON
from routelake.kernels.layout import Layout, new_control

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

    def __init__(self, rows: torch.Tensor, page_size: int) -> None:
        self.rows = rows
        self.first_epochs = [0] * (len(rows) // page_size)

    def get(self, blocks: Sequence[int]) -> Sequence[int]:
        """A block outside the pool reads as empty whatever its epoch."""
        if len(blocks) > 1:
            try:
                return itemgetter(*blocks)(self.first_epochs)  # type: ignore[no-any-return]
            except IndexError:
                pass
        return [self.first_epochs[block] if 0 <= index(block) < len(self.first_epochs) else 0 for block in blocks]

    def set(self, block: int, epoch: int) -> None:
        if 0 <= block < len(self.first_epochs):
            self.first_epochs[block] = epoch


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
        self.blocks = Pool(layout.new_table(num_blocks * page_size, device), page_size)
        self.host_blocks = Pool(
            layout.new_table(num_host_blocks * page_size, "cpu", pinned=device.type == "cuda"), page_size
        )
        self.control = new_control(device)
        self.uploader = Uploader(device)
        self.epoch = 0
        self.versions = [(0, -1)]  # (first epoch, policy version); the append thread reads it, and it only grows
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
        size = len(first_epochs)
        for block in as_list(blocks):
            if 0 <= block < size:
                first_epochs[block] = epoch

    def clear(self) -> None:
        self.begin_epoch()
        for pool in (self.blocks, self.host_blocks):
            pool.first_epochs = [self.epoch] * len(pool.first_epochs)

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
            for block, epoch in zip(targets, source.get(sources), strict=True):
                target.set(block, epoch)
            self.begin_epoch()  # the source blocks may be free now

    def grow(self, num_blocks: int) -> None:
        """Only for an engine that captures no CUDA graph of a step: such a graph keeps the old address."""
        with torch.inference_mode(False):
            rows = self.layout.new_table(num_blocks * self.page_size, self.device)
            rows[: len(self.rows)] = self.rows
        self.blocks.rows = rows
        self.blocks.first_epochs += [0] * (num_blocks - len(self.blocks.first_epochs))


def as_list(blocks: Any) -> Any:
    return blocks if type(blocks) is list else blocks.tolist() if hasattr(blocks, "tolist") else list(blocks)
