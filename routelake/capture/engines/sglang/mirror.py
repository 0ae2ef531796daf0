"""Keeps a recorder in step with one SGLang scheduler's KV cache, without ever waiting for the device.

The recorder's blocks are single KV slots, whatever SGLang's page size, since accepted drafts move one by one.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.capture.engines.serving.recording import Recording
from routelake.capture.engines.serving.tags import version_number
from routelake.capture.engines.sglang.ordered_calls import HostCopy, OrderedCalls
from routelake.capture.request import Request
from routelake.capture.row_checks import name_layers
from routelake.errors import InputError
from routelake.lake.shape import ModelShape

# Fills the buffer between steps, so that a silent layer reads as missing. SGLang marks its padding with -1.
SILENT = -2


class CacheMirror:
    """`ids` is the buffer [tokens, layers, K or more] that SGLang's layers report to, from inside its CUDA graphs.

    `block_tables` is SGLang's [request rows, positions], and `forward_stream()` makes the model's stream current.
    The recorder has one spare KV slot for each request row, from `first_spare` on.
    """

    def __init__(
        self,
        recording: Recording,
        shape: ModelShape,
        ids: torch.Tensor,
        block_tables: torch.Tensor,
        first_spare: int,
        forward_stream: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.recording, self.recorder = recording, recording.recorder
        self._shape, self._ids, self._block_tables = shape, ids, block_tables
        self._first_spare, self._forward_stream = first_spare, forward_stream
        self._moe_layers = torch.tensor(shape.moe_layers, device=ids.device)
        self._calls = OrderedCalls()
        self._num_written: int | None = None  # the rows of `ids` that the last step may have touched; None is all
        self._last_step: tuple[torch.Tensor, ...] = ()
        self._engine_version: Any = None
        self._version: int | None = None
        self._cached_versions: set[int | None] = set()  # the first two that have computed since the cache was empty
        self._spared: dict[int, int] = {}  # request row: the position whose routing is in its spare slot
        self._refilled: deque[torch.Tensor] = deque()

    def warm_up(self) -> None:
        """Check the layers if SGLang has run the model, as it does to capture graphs, and compile the step kernel."""
        reported = (self._ids[:, self._moe_layers, 0] != SILENT).any(0).tolist()
        if any(reported) and not all(reported):
            silent = [layer for layer, seen in zip(self._shape.moe_layers, reported, strict=True) if not seen]
            raise InputError(f"routing cannot be recorded: SGLang reports none for {name_layers(silent)}")
        with self._forward_stream(), self.recorder.dummy_run():
            for ids in (self._ids[:1], self._ids):
                tokens = torch.zeros(len(ids), dtype=torch.int64, device=ids.device)
                self._record(tokens, tokens, tokens, ids)

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Keep an error from the engine. The rows so far may no longer match their KV, so they are forgotten."""
        try:
            yield
        except Exception as error:
            self.recording.guard.count(doing, error)
            self._calls.add(self.recorder.clear_requests)

    def in_turn(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call it once the recorder has been told all that has happened so far."""
        self._calls.add(function, *arguments)

    def catch_up(self, wait: bool = False) -> None:
        if not self._calls:
            return
        with self._forward_stream():
            for function, calls in groupby(self._calls.take(wait), attrgetter("function")):
                every = [call.arguments for call in calls]
                for arguments in [(every,)] if function in (self._finish, self._preempt) else every:
                    with self.recording.guard("recording"):
                        function(*arguments)

    def follow_version(self, engine_version: Any) -> None:
        if engine_version != self._engine_version:
            self._engine_version = engine_version
            self.set_version(version_number(engine_version))

    def set_version(self, version: int | None) -> None:
        self._version = version
        self._calls.add(self.recorder.set_policy_version, version)

    def before_step(self) -> None:
        self._ids[: self._num_written].index_fill_(1, self._moe_layers, SILENT)
        self._num_written, self._last_step = None, ()

    def after_step(
        self,
        kv_slots: torch.Tensor,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        first_row: int,
        num_written: int | None,
    ) -> None:
        """The step's ids are in the buffer from `first_row` on. It touched no row from `num_written` on."""
        self._num_written = num_written
        if len(self._cached_versions) < 2:
            self._cached_versions.add(self._version)
        self._last_step = (kv_slots, token_ids, positions, self._ids[first_row : first_row + len(kv_slots)])
        self._step(*self._last_step)

    def accept_drafts(self, accepted: torch.Tensor, num_drafts: torch.Tensor) -> None:
        """SGLang moves the KV of a tree's accepted path to the front of the request's share of the last step.

        `accepted` [requests, depth] indexes that step's tokens. The root and `num_drafts` [requests] more count.
        """
        kv_slots, *rest = self._last_step
        fronts = kv_slots.view(len(accepted), -1)[:, : accepted.shape[1]]
        depth = fronts.shape[1]
        # On a GPU an index of -1 would not raise here, but end the engine.
        moves = (torch.arange(depth, device=fronts.device) <= num_drafts[:, None]) & (accepted[:, :depth] >= 0)
        targets = kv_slots.new_full((len(kv_slots) + 1,), -1)  # the last takes what does not move
        targets.scatter_(0, torch.where(moves, accepted[:, :depth], len(kv_slots)).long().flatten(), fronts.flatten())
        self._step(targets[:-1], *rest)

    def spare(self, row: int, position: int) -> None:
        """This position has just sampled a token, and SGLang may now swap its KV for a cached copy.

        If other weights may have computed that copy, keep the routing that sampled.
        """
        if len(self._cached_versions) > 1:
            self._spared[row] = position
            kv_slot = HostCopy(self._block_tables[row, position : position + 1])
            self._calls.add(self.recorder.copy_blocks, kv_slot, [self._first_spare + row])

    def cache_emptied(self) -> None:
        """Rows are left alone: retracted requests still need theirs, and a KV slot's next step replaces its row."""
        self._cached_versions.clear()

    def end(self, request: Request | None, row: int | None, *, retracted: bool = False, num_foreign: int = 0) -> None:
        """Call it before SGLang frees the request's `row`. Another node has computed its first `num_foreign` tokens."""
        spared = None if row is None else self._spared.pop(row, None)
        if request is None:
            return
        kv_slots = None if row is None else HostCopy(self._block_tables[row, : request.computed_tokens])
        self._calls.add(self._preempt if retracted else self._finish, request, kv_slots, row, spared, num_foreign)

    def swap_out(self, kv_slots: torch.Tensor, host_slots: torch.Tensor) -> None:
        self._empty_refilled()
        self._calls.add(self.recorder.swap_out, HostCopy(kv_slots), HostCopy(host_slots))

    def swap_in(self, host_slots: torch.Tensor, kv_slots: torch.Tensor) -> None:
        self._empty_refilled()
        self._calls.add(self.recorder.swap_in, HostCopy(host_slots), HostCopy(kv_slots))

    def refill(self, host_slots: torch.Tensor) -> None:
        """These get KV from a storage backend, which has no routing. Any thread may call this."""
        self._refilled.append(host_slots)

    def _empty_refilled(self) -> None:
        while self._refilled:
            host_slots = self._refilled.popleft()
            self._calls.add(self.recorder.swap_out, [-1] * len(host_slots), HostCopy(host_slots))

    def _step(self, *tensors: torch.Tensor) -> None:
        self.catch_up()
        if self._calls:  # the next step will overwrite the buffer
            self._calls.add(self._record, *(tensor.clone() for tensor in tensors))
        else:
            self._record(*tensors)

    def _record(
        self, kv_slots: torch.Tensor, token_ids: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor
    ) -> None:
        layers = ids[:, :, : self._shape.top_k].unbind(1)
        with self.recorder.step(kv_slots.long(), token_ids.long(), positions.long()):
            for layer in self._shape.moe_layers:
                self.recorder.route(layer, layers[layer])

    def _finish(self, ended: list[tuple[Any, ...]]) -> None:
        finished, unused = list[Request](), list[Request]()
        for request in (self._with_blocks(*each) for each in ended):
            # Rows that produced no token must not win over those of a retry.
            in_vain = request.finish_reason == "abort" and len(request.token_ids) == request.prompt_tokens
            (unused if in_vain else finished).append(request)
        self.recorder.finish(finished)
        self.recorder.abort(unused, keep=False)

    def _preempt(self, ended: list[tuple[Any, ...]]) -> None:
        self.recorder.preempt([self._with_blocks(*each) for each in ended])

    def _with_blocks(
        self, request: Request, kv_slots: NDArray[np.int32] | None, row: int, spared: int | None, num_foreign: int
    ) -> Request:
        if kv_slots is None:
            return request
        if spared is not None:
            kv_slots[spared : spared + 1] = self._first_spare + row
        kv_slots[:num_foreign] = -1  # a block outside the table reads as empty
        return replace(request, blocks=kv_slots)
