"""Wires a recorder into one of transformers' `ContinuousBatchProcessor`s. All of it runs on the engine's thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from routelake.capture.engines.transformers.continuous_cache import PagedCache, watch_cache
from routelake.capture.recorder import Recorder
from routelake.capture.request import Request
from routelake.models.patches import wrap

Method = Callable[..., Any]


@dataclass
class Shared:
    """What the caller's thread and the engines' threads both see."""

    described: dict[str, Request] = field(default_factory=dict)  # by the engine's own request id
    policy_version: int | None = None
    stepping: Recorder | None = None  # the recorder whose step is open


class EngineTap:
    def __init__(
        self, processor: Any, model_name: str, new_recorder: Callable[[PagedCache], Recorder], shared: Shared
    ) -> None:
        self._shared, self._scheduler = shared, processor.scheduler
        self._stream = processor.inputs_and_outputs.compute_stream
        self._allocated: list[int] = []
        self._finished: list[Request] = []
        self._cached_tokens: dict[str, int] = {}  # of each request that has been scheduled
        self._next_slots: list[int] = []
        self._policy_version: int | None = None
        self._warming_up = self._offloading = self._checked = False
        self._cache = watch_cache(processor, model_name, self._allocated.extend, self._copied)
        with torch.inference_mode(False):
            self._kv_slots = torch.full((processor.max_batch_tokens,), -1, device=processor.model_device)
        self.recorder = new_recorder(self._cache)

        wrap(processor, "warmup", self._warmup)
        wrap(processor, "reset", self._reset)
        wrap(processor, "update_batch", self._then_report)
        wrap(processor, "_handle_request_error", self._fail)
        wrap(processor.inputs_and_outputs, "prepare_batch_tensors", self._prepare)
        wrap(processor.model_runner, "compute_batch", self._compute)
        wrap(processor.model_runner, "_get_forward_fn", self._get_forward)
        wrap(processor.scheduler, "finish_request", self._finish)
        wrap(processor.scheduler, "clear_cancelled_requests", self._cancel)
        wrap(processor.offloading_manager, "offload_requests", self._offload)
        wrap(processor.offloading_manager, "restore_scheduled_requests", self._restore)
        wrap(processor.cache, self._cache.mark_complete, self._mark_complete)

    # Steps

    def _warmup(self, original: Method, model: Any) -> None:
        self._warming_up = True  # its requests get no KV slots, so they record nothing
        try:
            original(model)
        finally:
            self._warming_up = False

    def _prepare(self, original: Method, requests_in_batch: list[Any], *args: Any, **kwargs: Any) -> None:
        page_size, tables = self._cache.page_size, self._cache.allocator.block_table
        slots: list[int] = []
        for scheduled in () if self._warming_up else requests_in_batch:
            state = scheduled.state
            position, blocks = state.position_offset, tables[state.request_id]
            stop = position + scheduled.query_length
            self._cached_tokens.setdefault(state.request_id, position)  # a prefix hit, or a fork's inheritance
            while position < stop:
                block, offset = divmod(position, page_size)
                first, size = blocks[block] * page_size + offset, min(page_size - offset, stop - position)
                slots += range(first, first + size)
                position += size
        self._next_slots = slots
        original(requests_in_batch, *args, **kwargs)

    def _compute(self, original: Method, model: Any, batch: dict[str, Any]) -> None:
        size, table = batch["input_ids"].shape[1], self.recorder._table
        assert table is not None
        slots = self._next_slots + [-1] * (size - len(self._next_slots))
        with self._on_stream():
            self._report()
            if (version := self._shared.policy_version) != self._policy_version:
                self.recorder.set_policy_version(version)
                self._policy_version = version
            self._kv_slots[:size].copy_(table.uploader.vector(slots), non_blocking=True)
        original(model, batch)
        if not self._checked and not self._warming_up:
            self._checked = True
            self.recorder.check_layers()

    def _get_forward(self, original: Method, *args: Any, **kwargs: Any) -> tuple[Method, bool]:
        """The step kernel goes inside the CUDA graph, but outside what is compiled."""
        forward, use_graph = original(*args, **kwargs)

        def recorded(model: Any, batch: dict[str, Any], *args: Any) -> None:
            token_ids, positions = batch["input_ids"][0], batch["position_ids"][0]
            self._shared.stepping = self.recorder
            try:
                with self.recorder.step(self._kv_slots[: len(token_ids)], token_ids, positions):
                    forward(model, batch, *args)
            finally:
                self._shared.stepping = None

        return recorded, use_graph

    # Requests that end

    def _finish(self, original: Method, request_id: str) -> None:
        state = self._scheduler.active_requests.get(request_id)
        if state is not None and state.status.name == "FINISHED" and not self._offloading:
            at_eos = state.generated_tokens and state.generated_tokens[-1] in state._eos_token_ids
            self._finished.append(self._ended(state, "stop" if at_eos else "length"))
        original(request_id)

    def _fail(self, original: Method, error: Exception, state: Any) -> None:
        if state.status.name not in ("FINISHED", "FAILED") and state.initial_tokens:
            self._finished.append(self._ended(state, "error"))
        self._then_report(original, error, state)

    def _cancel(self, original: Method) -> Any:
        if not self._scheduler._requests_to_cancel:
            return original()
        tables = dict(self._cache.allocator.block_table)
        states = original()
        self._finished += [self._ended(state, "abort", tables.get(state.request_id)) for state in states]
        return self._then_report(lambda: states)

    def _reset(self, original: Method) -> None:
        """A kept manager starts again. Its prefix cache survives, and so do those blocks' rows."""
        original()
        # The engine zeroes its inputs on this stream and copies the first batch in on another, without waiting. On a
        # busy GPU the zeros can land last.
        self.recorder._synchronize()
        self._cached_tokens.clear()
        assert self.recorder._launcher is not None
        self.recorder._launcher.forget()

    def _ended(self, state: Any, reason: str, blocks: list[int] | None = None) -> Request:
        request = self._request(state, blocks)
        described = self._shared.described.pop(state.request_id, None) or request
        self._cached_tokens.pop(state.request_id, None)
        num_sampled = len(request.token_ids) - (request.prompt_tokens or 0)
        return replace(
            request,
            logprobs=state.logprobs if state.logprobs and len(state.logprobs) == num_sampled else None,
            step=described.step,
            group=described.group,
            labels=described.labels,
            finish_reason=reason,
        )

    def _request(self, state: Any, blocks: list[int] | None = None) -> Request:
        token_ids = state.initial_tokens + state.generated_tokens
        return Request(
            self._stored_id(state),
            token_ids,
            blocks or self._cache.allocator.block_table.get(state.request_id, [])[:],
            computed_tokens=min(state.position_offset, len(token_ids) - 1),  # one more step may be in flight
            prompt_tokens=state._true_initial_tokens or len(state.initial_tokens),
            cached_tokens=self._cached_tokens.get(state.request_id, 0),
        )

    def _stored_id(self, state: Any) -> str:
        described = self._shared.described.get(state.request_id)
        return str(state.request_id) if described is None else described.request_id

    # Blocks that move

    def _offload(self, original: Method) -> Any:
        starved = [(state, self._request(state)) for state, _ in self._scheduler.starved_requests]
        self._offloading = True
        try:
            result = original()
        finally:
            self._offloading = False
        with self._on_stream():
            for state, request in starved:
                if state.request_id not in self._scheduler.active_requests:
                    self.recorder.preempt([request])
                    if state.is_cpu_offloaded:
                        self.recorder.swap_out(request.blocks, self._cache.host_blocks(state.request_id))
        return result

    def _restore(self, original: Method, requests_in_batch: list[Any]) -> None:
        for scheduled in requests_in_batch:
            if scheduled.state.is_cpu_offloaded:
                host_blocks = self._cache.host_blocks(scheduled.state.request_id)
                blocks = self._cache.allocator.block_table[scheduled.state.request_id][: len(host_blocks)]
                with self._on_stream():
                    self._report()
                    self.recorder.swap_in(host_blocks[: len(blocks)], blocks)
        original(requests_in_batch)

    def _copied(self, sources: list[int], targets: list[int]) -> None:
        with self._on_stream():
            self._report()
            self.recorder.copy_blocks(sources, targets)

    def _mark_complete(self, original: Method, state: Any, complete_blocks: Any) -> None:
        """A block that fills up is traded for an older one with the same tokens, whose routing may be another."""
        if not complete_blocks:
            original(state, complete_blocks)
            return
        tables = self._cache.allocator.block_table
        before = tables.get(state.request_id, [])[:]
        original(state, complete_blocks)
        if (after := tables.get(state.request_id, [])) != before:
            last = max(index for index, block in enumerate(before) if block != after[index])
            stop = (last + 1) * self._cache.page_size
            with self._on_stream():  # with no tokens named, the rows are kept even in the middle of a prefill
                self.recorder.preempt([Request(self._stored_id(state), (), before, computed_tokens=stop)])

    def _then_report(self, original: Method, *args: Any) -> Any:
        try:
            return original(*args)
        finally:
            if self._finished:
                with self._on_stream():
                    self._report()

    def _report(self) -> None:
        """Finishes go first, since their blocks may be among those allocated since."""
        if self._finished:
            self.recorder.finish(self._finished)
            self._finished.clear()
        if self._allocated:
            self.recorder.allocate(self._allocated)
            self._allocated.clear()

    def _on_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
