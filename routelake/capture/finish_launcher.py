"""The stepping thread's side of a finish: plan the gather, launch it, and leave the rest to the append thread."""

import math
import threading
from collections.abc import Iterable
from itertools import pairwise
from operator import index
from typing import Any, Literal

import numpy as np
import torch

from routelake.capture.append_thread import AppendThread, Batch, Item
from routelake.capture.request import Request
from routelake.capture.staging import UPLOAD_WORDS, Staging
from routelake.capture.table import Table, as_list
from routelake.errors import InputError, StorageError
from routelake.kernels.finish import MIN_WIDE_SPANS, SPAN_FIELDS

# While the store is down, dropped requests still queue their tokens, to be committed as missing. This bounds them.
MAX_BACKLOG_TOKENS = 2**24
_MAX_PLAN_WORDS = UPLOAD_WORDS // 8  # of one launch, so that it fits the memory that was set aside


class FinishLauncher:
    def __init__(self, table: Table, appender: AppendThread, staging_bytes: int, wait_seconds: float) -> None:
        self._table, self._appender, self._wait_seconds = table, appender, wait_seconds
        self._downloaded = threading.Event()  # unset while a wait that timed out is still unanswered
        self._downloaded.set()
        self._staging = Staging(max(staging_bytes // 8, table.layout.count_words), table.device)
        self._saved: dict[str, int] = {}  # preempted requests, and the position up to which their rows are held
        self._tokens_put = 0
        # One event serves every launch: the append thread waits for its latest recording, which is never too early.
        self._written = torch.Event(table.device) if table.device.type == "cuda" else None
        self._items: list[Item] = []
        self._spans: list[int] = []
        self._blocks: list[int] = []
        self._gather_from: torch.Tensor | None = None
        for num_spans in (1, MIN_WIDE_SPANS):  # empty ones, which compile both forms of the kernel before serving
            self._spans += [0] * SPAN_FIELDS * num_spans
            self._launch()

    def submit(
        self, requests: Iterable[Request], action: Literal["store", "hold", "drop", "skip"], reason: str | None = None
    ) -> None:
        epoch, released = self._table.epoch, False
        for request in requests:
            released = True
            try:
                self._add(request, action, reason)
            except (TypeError, ValueError) as error:
                problem = InputError(f"request {request.request_id!r} is malformed: {error}")
                self._appender.lose(request.request_id, 0, problem)
            if len(self._spans) + len(self._blocks) > _MAX_PLAN_WORDS:
                self._send()
        self._send()
        if released and self._table.epoch == epoch:  # their blocks are free now, and no launch has begun a new epoch
            self._table.begin_epoch()

    def release_from(self, handle: str, position: int) -> None:
        if handle in self._saved:
            self._saved[handle] = min(self._saved[handle], position)

    def forget(self) -> None:
        self._saved.clear()
        self._appender.put("forget")

    def _add(self, request: Request, action: Literal["store", "hold", "drop", "skip"], reason: str | None) -> None:
        handle = request.handle or request.request_id
        num_tokens, start = len(request.token_ids), index(request.start)
        if start < 0:
            raise ValueError(f"start is {start}")
        first = max(start, self._saved.get(handle, 0))
        stop = num_tokens - 1 if request.computed_tokens is None else index(request.computed_tokens)
        if action == "hold":
            # In the middle of a prefill these rows have produced no token, and the recomputed ones will.
            if stop < max(num_tokens - 1, request.prompt_tokens or 0) or stop <= first:
                return
            item = Item(action, request, handle, 0, (), None, None, None)
        else:
            stop = min(stop, num_tokens - 1) if action == "store" else 0
            labels = None if request.labels is None else dict(request.labels)
            # Even a shallow copy of a long list touches every number in it, and would be most of a finish's time.
            token_ids = request.token_ids if type(request.token_ids) is list else _copy(request.token_ids)
            logprobs = None if request.logprobs is None else _copy(request.logprobs)
            item = Item(
                action, request, handle, num_tokens, token_ids, logprobs, labels, reason or request.finish_reason
            )
            held = self._saved.pop(handle, None)
            if self._tokens_put - self._appender.tokens_done > MAX_BACKLOG_TOKENS and self._wait_seconds < math.inf:
                error = StorageError(f"the recorder is over {MAX_BACKLOG_TOKENS} tokens ahead of its writer")
                self._appender.lose(request.request_id, max(num_tokens - 1 - start, 0), error)
                if held is not None:  # so that the append thread lets go of its rows
                    self._items.append(Item("skip", request, handle, 0, (), None, None, None))
                return
        stop = min(stop, len(request.blocks) * self._table.page_size)
        if first < stop:
            self._plan(item, first, stop)
            if action == "hold":
                self._saved[handle] = stop
        self._tokens_put += item.num_tokens
        self._items.append(item)

    def _plan(self, item: Item, first: int, stop: int) -> None:
        request, layout, page_size = item.request, self._table.layout, self._table.page_size
        blocks = as_list(request.blocks[first // page_size : (stop - 1) // page_size + 1])
        item.first_epochs = self._table.blocks.get(blocks)  # which also refuses what is not an integer
        # The rollup counts cached, prompt and response tokens apart.
        edges = {index(request.cached_tokens), index(request.prompt_tokens or 0)}
        item.cuts = cuts = [first, *sorted(edge for edge in edges if first < edge < stop), stop]
        num_rows = stop - first
        item.num_words = layout.num_columns * num_rows + layout.count_words * (len(cuts) - 1)
        item.offset = offset = self._reserve(item.num_words)
        if offset is not None:
            blocks_at, counts_at = len(self._blocks) - first // page_size, offset + layout.num_columns * num_rows
            self._blocks += blocks
            for left, right in pairwise(cuts):
                self._spans += (blocks_at, left, right - left, offset + left - first, num_rows, counts_at)
                counts_at += layout.count_words

    def _reserve(self, num_words: int) -> int | None:
        offset = self._staging.reserve(num_words)
        if offset is None and self._wait_seconds and self._downloaded.is_set():
            self._downloaded.clear()
            self._send(self._downloaded)
            if not self._downloaded.wait(min(self._wait_seconds, threading.TIMEOUT_MAX)):
                return None
            if num_words > self._staging.size:
                self._staging = Staging(num_words, self._table.device)
                self._gather_from = None
            offset = self._staging.reserve(num_words)
        return offset

    def _send(self, downloaded: threading.Event | None = None) -> None:
        if self._items or downloaded:
            if self._spans:
                self._launch()
            self._appender.put(Batch(self._items, self._staging, self._staging.reserved, self._written, downloaded))
            self._items = []
            if downloaded or 4 * (self._staging.reserved - self._staging.released) > self._staging.size:
                self._appender.hurry.set()

    def _launch(self) -> None:
        table, spans, blocks = self._table, self._spans, self._blocks
        self._spans, self._blocks = [], []
        for at in range(0, len(spans), SPAN_FIELDS):
            spans[at] += len(spans)
        if self._gather_from is not table.rows:
            self._gather_from = rows = table.rows
            self._gather = table.kernels.span_gatherer(
                table.layout, rows, table.page_size, table.control, self._staging.words
            )
        table.epoch += 1
        self._gather(*table.uploader.share(spans + blocks), len(spans) // SPAN_FIELDS, table.epoch)
        if self._written is not None:
            if torch.cuda.current_device() == table.device.index:
                self._written.record()
            else:
                self._written.record(torch.accelerator.current_stream(table.device))


def _copy(values: Any) -> Any:
    return values[:] if isinstance(values, list | tuple) else np.asarray(values).copy()
