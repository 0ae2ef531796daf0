"""The engine-neutral recorder. docs/capture.md shows how to wire it in."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch

from routelake.capture.append_thread import AppendThread
from routelake.capture.finish_launcher import FinishLauncher
from routelake.capture.forward_pass import ForwardPass
from routelake.capture.request import Counters, Request
from routelake.capture.row_checks import RowChecker
from routelake.capture.table import Blocks, Table
from routelake.errors import InputError
from routelake.kernels.layout import IGNORE, RECORD, SUSPEND, Layout
from routelake.kernels.step import StepTokens
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer_process import AnyWriter
from routelake.validation import seconds, whole_number

# The default staging is as large as the table, so that every running request can finish at once, plus this.
SPARE_STAGING_BYTES = 64 * 2**20


class Recorder:
    """Keeps each KV slot's routing on the device, and hands finished requests to `writer` in the background.

    Call it from the thread that steps the model, with the engine's compute stream current. Apart from `flush` and
    `close`, no call waits for the device or the store. Rows that cannot be trusted are stored as missing.

    `num_blocks` and `page_size` describe a full-attention KV cache, and `num_host_blocks` its swap space.
    `per_layer` reads each layer's ids at once, for engines that overwrite them later in the step. `extra_columns`
    is the number of shared experts' columns after the top-k. `token_group` is a process group whose ranks each route
    one consecutive slice of a step's tokens. A rank that stores nothing passes `writer=None` and the `shape`.
    `when_full="wait"` makes a finish wait until earlier rows have left the staging, instead of dropping its own.
    After a wait of `wait_seconds`, rows are dropped until the staging moves again.
    """

    def __init__(
        self,
        writer: AnyWriter | None,
        *,
        num_blocks: int,
        page_size: int,
        device: torch.device | str,
        num_host_blocks: int = 0,
        per_layer: bool = False,
        extra_columns: int = 0,
        token_group: Any = None,
        shape: ModelShape | None = None,
        staging_bytes: int | None = None,
        when_full: Literal["drop", "wait"] = "drop",
        wait_seconds: float = math.inf,
    ) -> None:
        if writer is not None:
            if shape not in (None, writer.run.shape):
                raise InputError(f"the model has {shape}, but the run has {writer.run.shape}")
            shape = writer.run.shape
        if shape is None:
            raise InputError("a recorder without a writer needs the model's shape")
        if when_full not in ("drop", "wait"):
            raise InputError(f"when_full must be 'drop' or 'wait', not {when_full!r}")
        wait_seconds = seconds("wait_seconds", wait_seconds) if when_full == "wait" else 0
        num_blocks, page_size = whole_number("num_blocks", num_blocks, 1), whole_number("page_size", page_size, 1)
        num_host_blocks = whole_number("num_host_blocks", num_host_blocks)
        extra_columns = whole_number("extra_columns", extra_columns)
        layout = Layout(shape.num_moe_layers, shape.num_experts, shape.top_k)
        if staging_bytes is None:
            staging_bytes = 8 * layout.num_columns * num_blocks * page_size + SPARE_STAGING_BYTES
        staging_bytes = whole_number("staging_bytes", staging_bytes, 1)

        self._device = torch.empty(0, device=device).device  # with its index
        self._suspended, self._num_dummy_runs = False, 0
        self._table: Table | None = None
        self._appender: AppendThread | None = None
        self._launcher: FinishLauncher | None = None
        self._writer = writer
        if writer is not None:
            with torch.inference_mode(False):
                self._table = Table(layout, num_blocks, page_size, num_host_blocks, self._device)
                checker = RowChecker(layout, page_size, shape.moe_layers, self._table.versions)
                self._appender = AppendThread(writer, checker, self._device, staging_bytes)
                self._launcher = FinishLauncher(self._table, self._appender, staging_bytes, wait_seconds)
            self._synchronize()  # the engine may step on another stream than this one
        self._forward = ForwardPass(shape, self._table, self._device, per_layer, extra_columns, token_group)

    @contextmanager
    def step(
        self,
        kv_slots: torch.Tensor,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        num_tokens: torch.Tensor | None = None,
    ) -> Iterator[None]:
        """Wrap the target model's forward pass. Captured in a CUDA graph, it records at every replay.

        The arguments are integer vectors on the device, one entry per token. A KV slot is block * page_size + offset.
        Padding has a KV slot of -1, or lies beyond the one-element tensor `num_tokens`.
        """
        self._forward.begin(StepTokens(kv_slots, token_ids, positions, num_tokens))
        try:
            yield
        except BaseException:
            self._forward.cancel()
            raise
        self._forward.end()

    def route(self, layer: int, ids: torch.Tensor) -> None:
        """Hand over one layer's logical expert ids [tokens, top-k]. `layer` is the model's own number for it.

        Calls outside `step`, and from layers past the model's last, are taken for a draft model's and ignored.
        """
        self._forward.route(layer, ids)

    @contextmanager
    def dummy_run(self) -> Iterator[None]:
        """Steps and graph replays in this block record nothing. Graphs captured in it record when replayed later."""
        if self._is_capturing():  # nothing runs during a capture, and the switch must not become part of the graph
            yield
            return
        self._num_dummy_runs += 1
        self._set_mode()
        try:
            yield
        finally:
            self._num_dummy_runs -= 1
            self._set_mode()

    def check_layers(self) -> None:
        """Raise unless every MoE layer reported properly in every step so far. Call it after the warm-up."""
        if self._forward.problems:
            raise InputError(f"routing cannot be captured: {next(iter(self._forward.problems))}")
        if not self._forward.num_steps and self._table is not None:
            raise InputError("routing cannot be checked: no forward pass has run inside `recorder.step`")

    def set_policy_version(self, version: int | None) -> None:
        """Rows computed from now on carry this version. Rows already in the table keep theirs."""
        number = -1 if version is None else whole_number("the policy version", version)
        self._check_not_capturing()
        if self._table is not None:
            self._table.set_version(number)

    def allocate(self, blocks: Blocks) -> None:
        """These blocks were taken from the free pool: forget their rows. Prefix-cache hits are not allocations."""
        if self._table is not None:
            self._table.allocate(blocks)

    def copy_blocks(self, sources: Blocks, targets: Blocks) -> None:
        """The engine copied these blocks' KV, in this order, as for a copy-on-write fork."""
        if self._table is not None:
            self._table.copy(self._table.blocks, sources, self._table.blocks, targets)

    def swap_out(self, blocks: Blocks, host_blocks: Blocks) -> None:
        if self._table is not None:
            self._table.copy(self._table.blocks, blocks, self._table.host_blocks, host_blocks)

    def swap_in(self, host_blocks: Blocks, blocks: Blocks) -> None:
        if self._table is not None:
            self._table.copy(self._table.host_blocks, host_blocks, self._table.blocks, blocks)

    def preempt(self, requests: Iterable[Request]) -> None:
        """These requests will be recomputed. The rows that produced their tokens are kept until they end."""
        if self._launcher is not None:
            self._launcher.submit(requests, "hold")

    def _keep_held(self, handle: str, num_rows: int) -> None:
        """A preempted request goes on from this many rows. Those held beyond were for tokens that it never got."""
        if self._launcher is not None:
            self._launcher.release_from(handle, num_rows)

    def finish(self, requests: Iterable[Request]) -> None:
        """Store these requests, with one launch. Their blocks may be reused as soon as this returns."""
        self._end(requests, "store", None)

    def abort(self, requests: Iterable[Request], *, keep: bool = True, reason: str = "abort") -> None:
        """End these requests with `reason` as their finish reason. Without `keep`, only their tokens are stored."""
        self._end(requests, "store" if keep else "drop", reason)

    def _discard(self, requests: Iterable[Request]) -> None:
        """End these requests, and store nothing of them. Their rows count as dropped."""
        self._end(requests, "skip", None)

    def _end(self, requests: Iterable[Request], action: Literal["store", "drop", "skip"], reason: str | None) -> None:
        if self._launcher is not None:
            self._launcher.submit(requests, "skip" if self._suspended else action, reason)
        elif self._appender is not None:
            for request in requests:
                error = InputError(f"request {request.request_id!r} ended after the recorder was closed")
                self._appender.lose(request.request_id, max(len(request.token_ids) - 1 - request.start, 0), error)

    def clear_requests(self) -> None:
        """Forget every row of every unfinished request, and of the prefix cache. Finished requests are unaffected."""
        if self._table is not None and self._launcher is not None:
            self._table.clear()
            self._launcher.forget()

    def suspend(self) -> None:
        """Stop recording, under captured graphs too. Requests that end before `resume` are not stored."""
        self._check_not_capturing()
        self._suspended = True
        self._set_mode()

    def resume(self) -> None:
        self._check_not_capturing()
        self._suspended = False
        self._set_mode()

    @property
    def counters(self) -> Counters:
        return Counters() if self._appender is None else self._appender.counters

    def flush(self) -> None:
        """Wait until every finished request is committed. Raises the first error that lost a request."""
        self._commit()
        if self._appender is not None:
            self._appender.raise_error()

    def _commit(self) -> None:
        if self._appender is not None and self._writer is not None:
            self._appender.drain()
            self._writer.flush()

    def _note_launching(self, launching: bool) -> None:
        """Whether the engine is in the middle of an eager forward pass."""
        if self._appender is not None:
            self._appender.engine_is_launching = launching

    def close(self) -> None:
        """Hand what has finished to the writer, which stays open. Raises the first error that lost a request."""
        launcher, self._launcher = self._launcher, None  # the table stays, since a captured graph may still write to it
        if self._appender is not None:
            if launcher is not None:
                self._appender.stop()
                self._synchronize()  # a queued kernel may still read pinned memory of ours
            self._appender.raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _set_mode(self) -> None:
        if self._table is not None:
            self._table.control[0].fill_(IGNORE if self._num_dummy_runs else SUSPEND if self._suspended else RECORD)

    def _check_not_capturing(self) -> None:
        if self._is_capturing():
            raise InputError("suspend, resume and set_policy_version cannot be captured: call them between replays")

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
