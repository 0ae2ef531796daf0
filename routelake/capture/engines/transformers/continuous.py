"""The adapter for transformers' continuous batching: `generate_batch`, and the manager behind it."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any, Literal

import torch

from routelake.capture.engines.transformers.continuous_cache import PagedCache
from routelake.capture.engines.transformers.continuous_engine import EngineTap, Shared
from routelake.capture.recorder import Recorder
from routelake.capture.request import Counters, Request, describe_requests
from routelake.errors import InputError, RouteLakeError
from routelake.lake.write.writer_process import AnyWriter
from routelake.models.families import transformers_release
from routelake.models.layers import unwrap
from routelake.models.moe import layers_to_record
from routelake.models.patches import wrap, wrapped
from routelake.models.taps import tapped
from routelake.validation import whole_number


@contextmanager
def record_continuous(
    model: Any, writer: AnyWriter, *, when_full: Literal["drop", "wait"] = "drop"
) -> Iterator["ContinuousRecording"]:
    """Record every continuous batching manager that `model` makes in this block.

    Leaving the block stops those that still run, once their requests are done, and hands everything to the writer.
    `when_full` is the recorder's option.
    """
    layers, model = layers_to_record(model, writer.run.shape), unwrap(model)
    if (release := transformers_release()) < (5, 17):
        raise InputError(
            f"recording continuous batching needs transformers 5.17 or newer, and this is {release[0]}.{release[1]}: "
            "upgrade it, or record generate"
        )
    if getattr(model, "_cached_continuous_batching_manager", None) is not None:
        raise InputError("the model keeps an earlier manager: call model.destroy_cached_continuous_batching_manager()")
    recording = ContinuousRecording(model, writer, when_full)
    with tapped(layers, recording._route), wrapped(model, "init_continuous_batching", recording._init):
        try:
            yield recording
        except BaseException:
            recording._close(hard_stop=True)
            raise
        recording._close(hard_stop=False)
    recording._raise_error()


class ContinuousRecording:
    """Made by `record_continuous`."""

    def __init__(self, model: Any, writer: AnyWriter, when_full: Literal["drop", "wait"]) -> None:
        self._model, self._writer, self._when_full = model, writer, when_full
        self._shared = Shared()
        # The engine frees its KV cache by dropping references, so we hold none to it.
        self._managers: weakref.WeakKeyDictionary[Any, list[Recorder]] = weakref.WeakKeyDictionary()
        self._recorders: list[Recorder] = []
        self._past = Counters()
        self._batch: list[Request] = []  # of the `generate_batch` call in progress
        self._batch_ids: dict[str, str] = {}  # the engine's id to ours
        self._outputs: dict[str, Any] = {}
        self._error: RouteLakeError | None = None
        self._closed = False

    @property
    def counters(self) -> Counters:
        return _total([self._past, *(recorder.counters for recorder in self._recorders)])

    def set_policy_version(self, version: int | None) -> None:
        """Rows computed from the engine's next step on carry this version. Call it while the manager is paused."""
        self._shared.policy_version = None if version is None else whole_number("the policy version", version)

    def generate_batch(
        self,
        inputs: list[list[int]],
        generation_config: Any = None,
        *,
        request_ids: Sequence[str],
        groups: Sequence[str | None] | None = None,
        labels: Sequence[Mapping[str, str] | None] | None = None,
        step: int | None = None,
        policy_version: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call `model.generate_batch(inputs, generation_config, **kwargs)`, and return its outputs by request id.

        `request_ids` has one entry per returned sequence, a prompt's samples in a row. `groups` and `labels` have one
        per prompt.
        """
        self._check_open()
        samples = (generation_config or self._model.generation_config).num_return_sequences or 1
        batch = describe_requests(request_ids, groups, labels, step, samples)
        if len(batch) != len(inputs) * samples:
            raise InputError(f"{len(batch)} request_ids were given for {len(inputs) * samples} returned sequences")
        if policy_version is not None:
            self.set_policy_version(policy_version)
        outputs: dict[str, Any] = {}
        self._batch, self._outputs = batch, outputs
        try:
            self._model.generate_batch(inputs, generation_config, **kwargs)
        finally:
            self._batch, self._batch_ids, self._outputs = [], {}, {}
            self._shared.described.clear()
        self._raise_error()
        return {request_id: outputs[request_id] for request_id in request_ids if request_id in outputs}

    def add_request(
        self,
        manager: Any,
        input_ids: list[int],
        *,
        request_id: str,
        group: str | None = None,
        labels: Mapping[str, str] | None = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """`manager.add_request(input_ids, request_id, **kwargs)`, with what the lake should know of the request."""
        self._check_open()
        if manager not in self._managers:
            raise InputError("this manager was made outside the `with record_continuous(...)` block")
        names = _sample_names(request_id, manager.num_return_sequences)
        requests = describe_requests(names, [group], [labels], step, len(names))
        self._shared.described.update(zip(names, requests, strict=True))
        return manager.add_request(input_ids, request_id=request_id, **kwargs)

    def flush(self) -> None:
        """Wait until the requests that have finished are committed."""
        for recorder in list(self._recorders):
            recorder.flush()
        self._writer.flush()
        self._raise_error()

    def _route(self, layer: int, ids: torch.Tensor) -> None:
        if self._shared.stepping is not None:
            self._shared.stepping.route(layer, ids)

    def _init(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        manager = original(*args, **kwargs)
        if manager not in self._managers:
            self._managers[manager] = []
            wrap(manager, "get_result", self._get_result)
            if manager.is_tp_driver:  # the other tensor-parallel ranks see the same tokens
                name = "_get_batch_processor" if hasattr(manager, "_get_batch_processor") else "_create_batch_processor"
                wrap(manager, name, self._attach)
                wrap(manager, "stop", self._stop)
        if self._batch:
            samples, first = manager.num_return_sequences, manager._request_counter
            if len(self._batch) % samples:
                raise InputError(f"the manager that the model keeps returns {samples} sequences for each prompt")
            prompts = range(first, first + len(self._batch) // samples)
            names = [name for prompt in prompts for name in _sample_names(f"req_{prompt}", samples)]
            self._shared.described.update(zip(names, self._batch, strict=True))
            self._batch_ids = {name: request.request_id for name, request in zip(names, self._batch, strict=True)}
        return manager

    def _get_result(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In release 5.17, `generate_batch` itself returns only the first sample of each prompt."""
        result = original(*args, **kwargs)
        if result is not None and result.request_id in self._batch_ids:
            self._outputs[self._batch_ids[result.request_id]] = result
        return result

    def _attach(self, original: Any) -> Any:
        manager = original.__self__
        kept, processor = manager.batch_processor, original()
        if processor is not kept and not self._closed:
            try:
                tap = EngineTap(processor, type(self._model).__name__, self._new_recorder, self._shared)
            except RouteLakeError as error:  # on the engine's own thread it would only be logged
                self._error = self._error or error
                raise
            self._managers[manager].append(tap.recorder)
            self._recorders.append(tap.recorder)
        return processor

    def _new_recorder(self, cache: PagedCache) -> Recorder:
        return Recorder(
            self._writer,
            num_blocks=cache.num_blocks,
            page_size=cache.page_size,
            num_host_blocks=cache.num_host_blocks,
            device=self._model.device,
            when_full=self._when_full,
        )

    def _stop(self, original: Any, *args: Any, **kwargs: Any) -> None:
        manager = original.__self__
        original(*args, **kwargs)
        if manager.batch_processor is None and not manager.is_running():
            while self._managers[manager]:
                self._retire(self._managers[manager].pop())

    def _retire(self, recorder: Recorder) -> None:
        try:
            recorder.close()
            if recorder._forward.problems:
                recorder.check_layers()
        except RouteLakeError as error:
            self._error = self._error or error
        finally:
            self._recorders.remove(recorder)
            self._past = _total([self._past, recorder.counters])

    def _close(self, hard_stop: bool) -> None:
        for manager, recorders in list(self._managers.items()):
            if manager.is_running():
                manager.stop(block=True, hard_stop=hard_stop)
            recorders.clear()
            manager.batch_processor, manager.warmed_up = None, False  # its CUDA graphs would go on recording
        self._closed = True
        while self._recorders:
            self._retire(self._recorders[0])

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this recording is closed: use it inside the `with record_continuous(...)` block")

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def _sample_names(request_id: str, samples: int) -> list[str]:
    """As the engine names a request's samples."""
    return [request_id, *(f"{request_id}__child#{index}" for index in range(samples - 1))]


def _total(counters: list[Counters]) -> Counters:
    return Counters(*map(sum, zip(*map(astuple, counters), strict=True)))
