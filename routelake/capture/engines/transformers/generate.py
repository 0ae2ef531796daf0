"""The adapter for transformers' `generate`.

Letters: B sequences in the batch. Position p of sequence b has KV slot p * B + b, so the table can grow with the batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from routelake.capture.recorder import Recorder
from routelake.capture.request import Counters, Request, describe_requests
from routelake.errors import InputError
from routelake.lake.write.writer_process import AnyWriter
from routelake.models.layers import MoeLayer, unwrap
from routelake.models.moe import layers_to_record
from routelake.models.patches import Wrapper, wrapped
from routelake.models.taps import tapped
from routelake.validation import number


@contextmanager
def record_generate(
    model: Any, writer: AnyWriter, *, logprobs: bool = True, temperature: float = 1.0
) -> Iterator["GenerateRecording"]:
    """Record the routing of `recording.generate(...)` calls. Leaving the block hands everything to the writer.

    `logprobs` also stores each sampled token's log-probability under the model at this `temperature`, whatever the
    sampler does with the logits.
    """
    if not number("temperature", temperature) > 0:
        raise InputError(f"temperature must be above 0, not {temperature!r}")
    layers = layers_to_record(model, writer.run.shape)
    device = unwrap(model).device if unwrap(model).device.type == "cuda" else "cpu"
    with Recorder(writer, num_blocks=1, page_size=1, device=device, when_full="wait") as recorder:
        yield GenerateRecording(model, layers, recorder, temperature if logprobs else None)


class GenerateRecording:
    """Made by `record_generate`."""

    def __init__(self, model: Any, layers: list[MoeLayer], recorder: Recorder, temperature: float | None) -> None:
        """Without a `temperature`, no log-probability is stored."""
        self._model, self._layers, self._recorder, self._temperature = model, layers, recorder, temperature

    @property
    def counters(self) -> Counters:
        return self._recorder.counters

    def generate(
        self,
        *args: Any,
        request_ids: Sequence[str],
        groups: Sequence[str | None] | None = None,
        labels: Sequence[Mapping[str, str] | None] | None = None,
        step: int | None = None,
        policy_version: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call `model.generate(*args, **kwargs)`, record each sequence up to its own end, and return the output.

        `request_ids` has one entry per returned sequence. `groups` and `labels` have one per prompt.
        """
        model = unwrap(self._model)
        config = model._prepare_generation_config(kwargs.get("generation_config"), **_options(kwargs))[0]
        check_method(config, kwargs)
        requests = describe_requests(request_ids, groups, labels, step, config.num_return_sequences or 1)
        generate = getattr(self._model, "generate", model.generate)  # PEFT has its own, DDP none
        return self._record(requests, policy_version, generate, *args, **kwargs)

    def _record(
        self, requests: list[Request], policy_version: int | None, generate: Wrapper, /, *args: Any, **kwargs: Any
    ) -> Any:
        model, recorder = unwrap(self._model), self._recorder
        if recorder._launcher is None:
            raise InputError("this recording is closed: call generate inside the `with record_generate(...)` block")
        recorder.set_policy_version(policy_version)
        recorder.clear_requests()
        call = _Call(recorder, len(requests), self._temperature)
        with ExitStack() as stack:
            stack.callback(recorder._forward.cancel)
            stack.enter_context(tapped(self._layers, recorder.route))
            stack.enter_context(wrapped(model, "_get_stopping_criteria", call.stopping_criteria))
            stack.enter_context(wrapped(model, "_prefill", call.prefill))
            stack.enter_context(wrapped(model, "prepare_inputs_for_generation", call.before_forward))
            stack.enter_context(wrapped(model, "_update_model_kwargs_for_generation", call.after_forward))
            output = generate(*args, **kwargs)
        recorder.finish(call.finished(requests, output if isinstance(output, torch.Tensor) else output.sequences))
        return output

    def _drain(self) -> None:
        """Wait until the writer has every request. Any thread may call it."""
        assert self._recorder._appender is not None
        self._recorder._appender.drain()


class _Call:
    """Follows one call from outside the model's forward pass, which may be compiled."""

    def __init__(self, recorder: Recorder, batch_size: int, temperature: float | None) -> None:
        self._recorder, self._batch_size, self._temperature = recorder, batch_size, temperature
        self._step = ExitStack()
        self._chunk_start: int | None = None  # the next column, during a chunked prefill
        self._logits: torch.Tensor | None = None
        self._logprobs: list[torch.Tensor] = []
        self._stopped: list[torch.Tensor] = []
        self._config: Any = None

    def prefill(self, original: Callable[..., Any], input_ids: Any, config: Any, inputs: Any, **kwargs: Any) -> Any:
        mask = inputs.get("attention_mask")
        if inputs.get("inputs_embeds") is not None:
            raise InputError("cannot record a call with inputs_embeds, whose prompts have no token ids")
        if len(input_ids) != self._batch_size:
            raise InputError(f"{self._batch_size} request_ids were given for {len(input_ids)} returned sequences")
        if mask is not None and mask.shape != input_ids.shape:
            raise InputError("cannot record a call whose attention_mask has another shape than its input_ids")
        device = self._recorder._device
        self._config = config
        self._mask = (torch.ones_like(input_ids) if mask is None else mask).to(device).bool()
        self._sequence = torch.arange(self._batch_size, device=device)[:, None]
        self._positions = torch.where(self._mask, self._mask.cumsum(1) - 1, -1)
        self._minus_padding = self._mask.sum(1, keepdim=True) - input_ids.shape[1]
        if config.prefill_chunk_size is not None:
            cache = inputs.get("cache", inputs.get("past_key_values"))
            self._chunk_start = 0 if cache is None else int(cache.get_seq_length())
        outputs = original(input_ids, config, inputs, **kwargs)
        self._chunk_start = None
        return outputs

    def before_forward(self, original: Callable[..., Any], input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._step.close()
        inputs = original(input_ids, *args, **kwargs)
        if self._config is None:
            raise InputError("cannot record this model's own decoding loop")
        tokens, prompt_width = inputs["input_ids"], self._mask.shape[1]
        if self._chunk_start is None:
            stop = input_ids.shape[1]
        else:
            stop = self._chunk_start = self._chunk_start + tokens.shape[1]
        first = stop - tokens.shape[1]
        if stop <= prompt_width:
            positions = self._positions[:, first:stop]
        else:  # without a KV cache the old tokens come again, but their first pass is the one to keep
            positions = self._minus_padding + (stop - 1)
            if first < stop - 1:
                positions = torch.nn.functional.pad(positions, (stop - 1 - first, 0), value=-1)
        table = self._recorder._table
        assert table is not None
        if len(table.rows) < stop * self._batch_size:
            table.grow(max(min(2 * stop, self._config.max_length), stop) * self._batch_size)
        kv_slots = torch.add(self._sequence, positions, alpha=self._batch_size)  # negative for padding
        columns = (kv_slots, tokens.to(table.device), positions)
        self._step.enter_context(self._recorder.step(*(column.reshape(-1) for column in columns)))
        return inputs

    def after_forward(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._step.close()
        if len(self._stopped) < 2:  # the prefill and the first decode step, which may be the first compiled one
            self._recorder.check_layers()
        self._logits = None if self._temperature is None else outputs.logits[:, -1]
        return original(outputs, *args, **kwargs)

    def stopping_criteria(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Padding may be any token, so only the criteria's own verdicts say where each sequence ended."""
        criteria, call = original(*args, **kwargs), self

        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                stopped = criteria(input_ids, *args, **kwargs)
                call._after_sampling(input_ids[:, -1:], stopped)
                return stopped

        return Watched(criteria)

    def finished(self, requests: list[Request], sequences: torch.Tensor) -> list[Request]:
        if not self._stopped:
            raise InputError("cannot record this model's own decoding loop")
        mask, tokens = self._mask.cpu().numpy(), sequences.cpu().numpy()
        prompt_width = mask.shape[1]
        stopped = torch.stack(self._stopped, 1).cpu().numpy()[:, : tokens.shape[1] - prompt_width]
        logprobs = torch.cat(self._logprobs, 1).cpu().numpy() if self._logprobs else None
        self._stopped, self._logprobs = [], []
        eos = np.ravel([] if self._config.eos_token_id is None else torch.as_tensor(self._config.eos_token_id).tolist())
        finished = []
        for row, request in enumerate(requests):
            num_new = int(stopped[row].argmax()) + 1 if stopped[row].any() else stopped.shape[1]
            prompt = tokens[row, :prompt_width][mask[row]]
            token_ids = np.concatenate([prompt, tokens[row, prompt_width : prompt_width + num_new]])
            by_length = prompt_width + num_new >= self._config.max_length and token_ids[-1] not in eos
            finished.append(
                replace(
                    request,
                    token_ids=token_ids,
                    blocks=np.arange(len(token_ids)) * self._batch_size + row,
                    prompt_tokens=len(prompt),
                    logprobs=None if logprobs is None else logprobs[row, :num_new],
                    finish_reason="length" if by_length else "stop",
                )
            )
        return finished

    def _after_sampling(self, sampled: torch.Tensor, stopped: torch.Tensor) -> None:
        self._stopped.append(stopped)
        if self._logits is not None and self._temperature is not None:
            logits = self._logits if self._temperature == 1 else self._logits.float() / self._temperature
            logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
            # A finished sequence's padding may lie outside the vocabulary.
            self._logprobs.append(logprobs.gather(1, sampled.to(logprobs.device).clamp(0, logprobs.shape[1] - 1)))
            self._logits = None


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "generation_config"}


def check_method(config: Any, kwargs: dict[str, Any]) -> None:
    method = config.get_generation_mode(kwargs.get("assistant_model")).value.replace("_", " ")
    if kwargs.get("custom_generate") is not None:
        method = "custom_generate"
    elif config.guidance_scale not in (None, 1):
        method = "guidance_scale"
    elif config.cache_implementation == "paged":
        raise InputError("cache_implementation='paged' is continuous batching: use record_continuous")
    if method not in ("greedy search", "sample"):
        raise InputError(f"cannot record generate with {method}: only sampling and greedy search are supported")
