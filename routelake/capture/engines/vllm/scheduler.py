"""The part in vLLM's engine core: it lists what happens to requests and KV blocks, for the workers to replay."""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from routelake.capture.engines.serving.guard import Guard
from routelake.capture.engines.serving.tags import version_number
from routelake.capture.engines.vllm import internals
from routelake.capture.engines.vllm.messages import CONTROL, DELIVER, EVENTS, START, Delivery, Event
from routelake.capture.request import Request
from routelake.models.patches import wrap

_LAST_DELIVERIES_SECONDS = 1.0
_CACHED = "routelake_cached_tokens"  # an attribute of vLLM's request


def _phases(request: Any) -> dict[str, Any]:
    """The finish kernel counts experts between these edges. The writer must count again if it is given others."""
    return {"prompt_tokens": request.num_prompt_tokens, "cached_tokens": getattr(request, _CACHED, 0)}


class SchedulerTap:
    """Events travel with the next step, ahead of its forward pass, so a freed block is read before it is reused."""

    def __init__(self, core: Any) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._group, _ = internals.token_group(core.scheduler.kv_cache_config)
        self._events: list[Event] = []
        self._guard = Guard(lambda: self._events.append(("clear_requests", ())))
        self._preempted: set[str] = set()
        self._held: dict[str, Any] = {}  # finished here, and not yet delivered
        self._delivered: set[str] = set()  # delivered, and not yet finished here
        wrap(core.scheduler, "schedule", self._schedule)
        wrap(core.scheduler, "_preempt_request", self._preempt)
        wrap(core.scheduler, "_free_request", self._free)
        wrap(core.scheduler.kv_cache_manager.block_pool, "get_new_blocks", self._allocate)
        wrap(core, "set_weight_version", self._set_weight_version)
        wrap(core, "shutdown", self._shutdown)
        if hasattr(core, "input_queue"):
            wrap(core, "_reject_utility_in_shutdown", self._reject_in_shutdown)
        setattr(core, DELIVER, self.deliver)
        setattr(core, CONTROL, self.control)

    def deliver(self, deliveries: Sequence[Sequence[Any]]) -> None:
        for delivery in deliveries:
            with self._guard("storing a request"):
                self._store(Delivery(*delivery))
        with self._guard("storing a request"):
            # No step is coming. Those that a stop string or an abort has ended are only about to be removed.
            if self._events and self._scheduler.get_num_unfinished_requests() <= len(self._delivered):
                self.control("nothing", None)

    def control(self, action: str, value: Any) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        answers = self._core.model_executor.collective_rpc(CONTROL, args=(events, action, value))
        return [*answers, {"stats": {"errors": self._guard.num_errors}}]

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self._events or self._preempted or output.scheduled_new_reqs or output.kv_cache_block_copies:
            with self._guard("scheduling"):
                for new in output.scheduled_new_reqs:  # a resumed request keeps its first count
                    vars(self._scheduler.requests[new.req_id]).setdefault(_CACHED, new.num_computed_tokens)
                for handle in [handle for handle in self._preempted if handle in output.num_scheduled_tokens]:
                    self._preempted.remove(handle)
                    request = self._scheduler.requests[handle]
                    num_rows = request.num_tokens - 1 if request.num_output_tokens else 0  # those that gave it tokens
                    self._events.append(("_keep_held", (handle, num_rows)))
                if copies := output.kv_cache_block_copies:
                    self._events.append(("copy_blocks", tuple(zip(*copies, strict=True))))
            setattr(output, EVENTS, self._events)
            self._events = []
        return output

    def _allocate(self, original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        blocks = original(*args, **kwargs)
        self._add("allocate", [block.block_id for block in blocks])
        return blocks

    def _preempt(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        with self._guard("preempting a request"):
            # With the steps in flight: their tokens are still to come. `_keep_held` later cuts what was rejected.
            if self._hold(request, request.num_computed_tokens):
                self._preempted.add(request.request_id)
        return original(request, *args, **kwargs)

    def _free(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        with self._guard("finishing a request"):
            if self._hold(request, min(request.num_computed_tokens, request.num_tokens - 1)):
                self._held[request.request_id] = request
            self._preempted.discard(request.request_id)
            self._delivered.discard(request.request_id)
        return original(request, *args, **kwargs)

    def _hold(self, request: Any, num_rows: int) -> bool:
        """Take the rows of a request whose blocks are about to be freed, if it is still to be stored."""
        handle, start = request.request_id, (request.sampling_params.extra_args or {}).get(START)
        if start is None or handle in self._delivered:
            self._add("preempt", [Request(handle, (), ())])  # the recorder must know that blocks change hands
            return False
        fields = {"computed_tokens": num_rows, "start": start, **_phases(request)}
        self._add("preempt", [Request(handle, range(request.num_tokens), self._blocks(handle), **fields)])
        return True

    def _store(self, delivery: Delivery) -> None:
        handle = delivery.handle
        if request := self._held.pop(handle, None):
            blocks = []
        elif request := self._scheduler.requests.get(handle):  # a stop string or an abort has ended it
            blocks = self._blocks(handle)
            self._delivered.add(handle)
        else:  # aborted before it arrived
            return
        ended = Request(
            delivery.key,
            request._all_token_ids[: request.num_prompt_tokens + delivery.num_output_tokens],
            blocks,
            handle=handle,
            computed_tokens=request.num_computed_tokens,
            logprobs=None if delivery.logprobs is None else np.frombuffer(delivery.logprobs, np.float32),
            **_phases(request),
            **delivery.fields,
        )
        self._add("finish" if delivery.num_output_tokens else "abort_unsampled", [ended])

    def _blocks(self, handle: str) -> list[int]:
        return [block.block_id for block in self._scheduler.kv_cache_manager.get_blocks(handle).blocks[self._group]]

    def _add(self, method: str, items: list[Any]) -> None:
        """Neighbouring events of one kind become one call, and so one launch."""
        if self._events and self._events[-1][0] == method:
            self._events[-1][1][0].extend(items)
        elif items:
            self._events.append((method, (items,)))

    def _set_weight_version(self, original: Callable[[str], None], version: str) -> None:
        original(version)
        self._events.append(("set_policy_version", (version_number(version),)))

    def _reject_in_shutdown(self, original: Callable[..., bool], client: int, call_id: int, method: str) -> bool:
        return method not in (DELIVER, CONTROL) and original(client, call_id, method)

    def _shutdown(self, original: Callable[[], None]) -> None:
        with self._guard("stopping"):
            deadline = time.monotonic() + _LAST_DELIVERIES_SECONDS
            with suppress(queue.Empty):
                while (inputs := getattr(self._core, "input_queue", None)) and (self._held or not inputs.empty()):
                    self._core._handle_client_request(*inputs.get(timeout=max(deadline - time.monotonic(), 0)))
            # vLLM may be stopping because its workers are gone, so they are not waited for.
            if self._events:
                events, self._events = self._events, []
                self._core.model_executor.collective_rpc(CONTROL, timeout=1, args=(events, "nothing", None))
        original()
