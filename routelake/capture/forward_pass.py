"""One forward pass: collect the layers' ids, check that they can be trusted, and launch the step kernel."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from routelake.capture.row_checks import name_layers
from routelake.capture.table import Table
from routelake.kernels.step import StepTokens
from routelake.lake.shape import ModelShape

logger = logging.getLogger("routelake.capture")

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


class ForwardPass:
    def __init__(
        self,
        shape: ModelShape,
        table: Table | None,
        device: torch.device,
        per_layer: bool,
        extra_columns: int,
        token_group: Any,
    ) -> None:
        self.problems: dict[str, None] = {}  # each once, in order
        self.num_steps = 0
        self._shape, self._table, self._device = shape, table, device
        self._per_layer, self._extra_columns, self._group = per_layer, extra_columns, token_group
        self._indices = {layer: index for index, layer in enumerate(shape.moe_layers)}
        self._tokens: StepTokens | None = None
        self._open = False
        self._num_rows = 0  # of a layer's ids on this rank
        # (layer, its ids or None if they are already in the table, their version counter if that can be trusted)
        self._handed: list[tuple[int, Any, int | None]] = []

    def begin(self, tokens: StepTokens) -> None:
        self._handed.clear()
        self._open = True
        self._tokens = None
        columns = (tokens.kv_slots, tokens.token_ids, tokens.positions)
        on_device = columns if tokens.count is None else (*columns, tokens.count)
        if not all(self._is_integers(tensor) and tensor.device == self._device for tensor in on_device):
            self._complain(
                f"a step's KV slots, token ids, positions and count must be integer tensors on {self._device}"
            )
        elif any(column.shape != (tokens.kv_slots.numel(),) for column in columns):
            shapes = ", ".join(str(list(column.shape)) for column in columns)
            self._complain(f"a step's KV slots, token ids and positions must be vectors of one length, not {shapes}")
        elif tokens.kv_slots.numel() and (self._table is not None or self._group is not None):
            self._tokens = tokens
            self._num_rows = len(tokens.kv_slots)
            if self._group is not None:
                self._num_rows = -(-self._num_rows // self._group.size())

    def route(self, layer: int, ids: torch.Tensor) -> None:
        if not self._open or layer >= self._shape.num_layers:  # a draft model, or an MTP layer
            return
        if not self._per_layer:
            watched = not torch.compiler.is_compiling() and _has_own_version(ids)
            self._handed.append((layer, ids, ids._version if watched else None))
        elif torch.compiler.is_compiling() or self._group is not None:
            self._handed.append((layer, ids.clone(), None))
        elif self._tokens is not None and layer in self._indices and (usable := self._usable(layer, ids)) is not None:
            self._scatter([usable], self._indices[layer])
            self._handed.append((layer, None, None))
        else:
            self._handed.append((layer, ids, None))

    def cancel(self) -> None:
        self._open = False
        self._handed.clear()

    def end(self) -> None:
        try:
            if self._open and self._tokens is not None:
                self.num_steps += 1
                self._write(self._tokens)
        finally:
            self.cancel()

    def _write(self, tokens: StepTokens) -> None:
        if self._group is None and (in_order := self._in_order()):
            self._scatter(in_order, 0)
            return
        untrusted = self._untrusted()
        handed = {layer: ids for layer, ids, _ in self._handed if layer not in untrusted}
        pending: dict[int, torch.Tensor] = {}
        for layer, index in self._indices.items():
            if layer not in handed or handed[layer] is not None:
                usable = self._usable(layer, handed[layer]) if layer in handed else None
                if usable is None:  # out of range, so the row reads as missing and names the layer
                    usable = torch.full((self._num_rows, self._shape.top_k), -1, device=self._device)
                pending[index] = usable
        if len(pending) < len(self._indices):
            for index, ids in pending.items():
                self._scatter([ids], index)
        elif self._group is None:
            self._scatter(list(pending.values()), 0)
        else:
            self._scatter(self._gather(list(pending.values()), len(tokens.kv_slots)), 0)

    def _in_order(self) -> list[torch.Tensor] | None:
        """Every layer's ids, if all is as usual. It takes less time than finding out what is not."""
        if not self._handed or self._extra_columns:
            return None
        layers, tensors, versions = zip(*self._handed, strict=True)
        if layers != self._shape.moe_layers or not all(isinstance(ids, torch.Tensor) for ids in tensors):
            return None
        kinds = {(ids.shape, ids.dtype, ids.device) for ids in tensors}
        usual = (
            kinds == {((self._num_rows, self._shape.top_k), tensors[0].dtype, self._device)}
            and tensors[0].dtype in _INTEGERS
            and len({ids.data_ptr() for ids in tensors}) == len(tensors)
            and all(
                version == ids._version for ids, version in zip(tensors, versions, strict=True) if version is not None
            )
        )
        return list(tensors) if usual else None

    def _untrusted(self) -> set[int]:
        times = Counter(layer for layer, _, _ in self._handed)
        kept = [(layer, ids, version) for layer, ids, version in self._handed if isinstance(ids, torch.Tensor)]
        addresses = Counter(ids.data_ptr() for _, ids, _ in kept)
        advice = ": make the recorder with per_layer=True"
        faults = {
            "handed over no ids": [layer for layer in self._indices if layer not in times],
            "handed over ids more than once in a step": [layer for layer, count in times.items() if count > 1],
            "handed over ids, but the run's shape has no such MoE layer": sorted(times.keys() - self._indices.keys()),
            f"had its ids rewritten in place{advice}": [
                layer for layer, ids, version in kept if version is not None and ids._version != version
            ],
            f"handed over the same buffer{advice}": [
                layer for layer, ids, _ in kept if addresses[ids.data_ptr()] > 1 and ids.numel()
            ],
        }
        for fault, layers in faults.items():
            if layers:
                self._complain(f"{name_layers(layers)} {fault}")
        return {layer for layers in faults.values() for layer in layers}

    def _usable(self, layer: int, ids: torch.Tensor) -> torch.Tensor | None:
        """`ids` as [rows, K] on our device, or None after a complaint."""
        assert self._tokens is not None
        top_k = self._shape.top_k
        width = top_k + self._extra_columns
        num_real = self._num_rows
        if self._group is not None:  # the last ranks' slices may be short, or padded by the engine
            num_real = min(max(len(self._tokens.kv_slots) - self._group.rank() * self._num_rows, 0), self._num_rows)
        if not self._is_integers(ids) or ids.shape not in ((self._num_rows, width), (num_real, width)):
            found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
            self._complain(f"layer {layer} handed over {found}, not integer ids [{num_real}, {width}]")
            return None
        if self._extra_columns:
            ids = ids[:, :top_k]
        if ids.device != self._device:
            ids = ids.to(self._device)
        if ids.shape[0] < self._num_rows:
            ids = torch.nn.functional.pad(ids, (0, 0, 0, self._num_rows - len(ids)))
        return ids

    def _gather(self, ids: list[torch.Tensor], num_tokens: int) -> Sequence[torch.Tensor]:
        """Every rank's slice of every layer, in one collective."""
        ours = torch.stack(ids, 1).long().clamp_(-1, self._shape.num_experts).to(torch.int16)
        everyone = ours.new_empty((self._group.size() * len(ours), *ours.shape[1:]))
        # Neither NCCL nor gloo knows int16.
        torch.distributed.all_gather_into_tensor(everyone.view(torch.uint8), ours.view(torch.uint8), self._group)
        return everyone[:num_tokens].unbind(1)

    def _scatter(self, ids: Sequence[torch.Tensor], first_layer: int) -> None:
        if (table := self._table) is not None:
            table.kernels.scatter_step(table.layout, table.rows, table.control, self._tokens, ids, first_layer)

    @staticmethod
    def _is_integers(tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.dtype in _INTEGERS

    def _complain(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < 100:
            self.problems[problem] = None
            logger.warning("%s. The rows of such steps will be missing.", problem)


def _has_own_version(ids: object) -> bool:
    """A view shares its counter with its siblings, and a tensor made in inference mode has none."""
    return isinstance(ids, torch.Tensor) and not ids.is_inference() and ids._base is None
