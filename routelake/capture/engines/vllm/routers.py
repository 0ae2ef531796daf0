"""From vLLM's routers to the step kernel. The last MoE layer's call launches it, so it is part of each CUDA graph."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from routelake.capture.engines.serving.recording import Recording
from routelake.capture.engines.vllm import internals
from routelake.lake.shape import ModelShape

logger = logging.getLogger("routelake.capture")


class RouterTap:
    """Where it can, the kernel reads each router's own tensor, and a step costs one launch.

    Otherwise the ids first go through the buffer of vLLM's capturer, at a copy for each layer. That capturer finds
    this engine's tokens among those of others, and its copy is safe from an experts kernel that overwrites the ids.
    """

    def __init__(self, recording: Recording, shape: ModelShape, runner: Any, kv_cache_config: Any, group: int) -> None:
        self.runner, self.num_passes = runner, 0
        self._recording, self._shape = recording, shape
        self._kv_cache_config, self._group = kv_cache_config, group
        self._layers = frozenset(shape.moe_layers)
        self._ids: dict[int, torch.Tensor] = {}
        self._copies: dict[int, torch.Tensor] | None = None  # in the warm-up, the ids as they were handed over
        self._capturer = internals.own_capturer(runner)  # a router has one callback, so ours feeds vLLM's
        self._buffered = False
        internals.find("routed_experts_capturer").bind_routed_experts_capturer(runner.get_model(), self)
        if runner.vllm_config.parallel_config.data_parallel_size > 1 or "restore_rows" in vars(self):
            self._use_buffer()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """vLLM runs each size eagerly before it captures a graph of it, so each kernel's way with the ids is seen."""
        self._copies = {}
        try:
            yield
        finally:
            self._copies = None

    def capture(self, layer: int, ids: torch.Tensor) -> None:
        """Called in eager steps and while a graph is captured, and never in a replay."""
        num_tokens = len(ids)
        if self._copies is not None or self._buffered:
            num_tokens = internals.num_local_tokens(self.runner.vllm_config, num_tokens)
            if num_tokens != len(ids):  # sequence parallelism
                self._use_buffer()
        if self._capturer is not None:
            self._capturer.capture(layer, ids)
        if layer not in self._layers:
            return
        if layer == self._shape.moe_layers[0]:
            self._ids = {}
            self._recording.recorder._note_launching(True)
        self._ids[layer] = internals.buffered_ids(self._capturer, layer)[:num_tokens] if self._buffered else ids
        if self._copies is not None and not (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._copies[layer] = self._ids[layer].clone()
        if layer == self._shape.moe_layers[-1]:
            with self._recording.guard("recording a step"):
                self._record(num_tokens)

    def _record(self, num_tokens: int) -> None:
        handed, self._ids, recorder = self._ids, {}, self._recording.recorder
        recorder._note_launching(False)
        self.num_passes += 1
        if self._copies:
            copies, self._copies = self._copies, {}
            aliased = len({ids.data_ptr() for ids in handed.values()}) < len(handed)
            if aliased or not all(torch.equal(ids, copies[layer]) for layer, ids in handed.items()):
                self._use_buffer()
                handed = copies
        with recorder.step(*(column[:num_tokens] for column in internals.step_buffers(self.runner, self._group))):
            for layer, ids in handed.items():
                recorder.route(layer, ids)

    def _use_buffer(self) -> None:
        if not self._buffered:
            self._buffered = True
            if self._capturer is None:
                self._capturer = internals.new_capturer(self.runner.vllm_config, self._kv_cache_config)
            if "restore_rows" in vars(self):  # `bind_routed_experts_capturer` found a model with a layout of its own
                self._capturer.restore_rows = vars(self)["restore_rows"]
            logger.info("routelake copies each layer's expert ids, as vLLM's own capture does")
