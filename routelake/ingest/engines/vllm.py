"""vLLM's replies: chat, completions, /inference/v1/generate, and `RequestOutput`.

Each choice holds base64 of a `.npy` array [N - 1 - start, all layers, K]; offline it holds the array itself.
Release 0.21 sends the prompt's rows once, beside the choices, and all rows as nested lists.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines import choice as fields
from routelake.ingest.engines.choice import FIELD, Choice, count, first_of, member, sequence
from routelake.ingest.engines.payload import decode_base64, read_npy
from routelake.lake.shape import ModelShape

REMEDY = "start vLLM with --enable-return-routed-experts"
_PROMPT_FIELD = "prompt_routed_experts"


def id_bytes(shape: ModelShape) -> int:
    return shape.dtype.itemsize


def recognizes(reply: Any) -> bool:
    choices = member(reply, "choices")
    if isinstance(choices, list):
        return any(isinstance(choice, dict) and FIELD in choice for choice in choices)
    return member(reply, "outputs") is not None


def read(reply: Any, shape: ModelShape) -> list[Choice]:
    choices = (_read_json if member(reply, "outputs") is None else _read_request_output)(reply, shape)
    if member(reply, "kv_transfer_params", "do_remote_prefill"):  # what the decode server is to be told
        choices = [replace(choice, only_prefill=choice.output_tokens < 2) for choice in choices]
    if _PROMPT_FIELD in reply if isinstance(reply, dict) else hasattr(reply, _PROMPT_FIELD):
        payload = member(reply, _PROMPT_FIELD)
        one_prompt = member(reply, "outputs") is not None or fields.has_one_prompt(reply)  # else, whose are they?
        prompt_rows = _array(payload, shape) if payload is not None and one_prompt else None
        choices = [_after_prompt_rows(prompt_rows, choice) for choice in choices]
    return choices


def _after_prompt_rows(prompt_rows: NDArray[Any] | None, choice: Choice) -> Choice:
    """The choice's own rows start at P. There may be one for the last token, which was never forwarded, or too few."""
    own, wanted = choice.experts, max(choice.output_tokens - 1, 0)
    if own is None or len(own) > choice.output_tokens:
        return choice
    parts = [part for part in (prompt_rows, own[:wanted]) if part is not None and len(part)]
    if not parts:
        return replace(choice, experts=own[:0])
    if parts[0].shape[1:] != parts[-1].shape[1:]:
        raise InputError(f"{_PROMPT_FIELD} is {list(parts[0].shape)}, which does not go with {list(own.shape)}")
    if len(own) < wanted:
        parts.append(np.full((wanted - len(own), *parts[0].shape[1:]), -1, np.int8))
    return replace(choice, experts=np.concatenate(parts)[: None if choice.output_tokens else -1])


def _read_json(reply: Any, shape: ModelShape) -> list[Choice]:
    choices = fields.choices_of(reply)
    experts = [_experts(reply, choice, shape) for choice in choices]
    prompts = [first_of(member(choice, "prompt_token_ids"), member(reply, "prompt_token_ids")) for choice in choices]
    counts = [
        fields.token_counts(reply, prompt, member(choice, "token_ids"))
        for choice, prompt in zip(choices, prompts, strict=True)
    ]
    known = [pair for pair in counts if pair]
    if len(known) < len(choices):
        known = _counts_from_rows(reply, experts)
    cached = fields.cached_tokens(reply)
    return [
        Choice(
            request_id=first_of(member(reply, "id"), member(reply, "request_id")),
            index=fields.index_of(choice, number, len(choices)),
            payload=member(choice, FIELD),
            experts=experts[number],
            prompt_tokens=known[number][0],
            output_tokens=known[number][1],
            prompt_ids=prompts[number],
            output_ids=member(choice, "token_ids"),
            logprobs=fields.openai_logprobs(choice),
            cached_tokens=cached,
            finish_reason=member(choice, "finish_reason"),
            versions=member(choice, "weight_versions"),
        )
        for number, choice in enumerate(choices)
    ]


def _read_request_output(reply: Any, shape: ModelShape) -> list[Choice]:
    if member(reply, "finished") is False:
        raise InputError("this RequestOutput is not finished: only the last one of a request holds its routing")
    outputs = sequence("outputs", member(reply, "outputs"))
    prompt_ids = sequence("prompt_token_ids", member(reply, "prompt_token_ids"))
    choices = []
    for number, output in enumerate(outputs):
        output_ids = sequence("token_ids", member(output, "token_ids"))
        choices.append(
            Choice(
                request_id=member(reply, "request_id"),
                index=fields.index_of(output, number, len(outputs)),
                payload=member(output, FIELD),
                experts=_experts(reply, output, shape),
                prompt_tokens=len(prompt_ids),
                output_tokens=len(output_ids),
                prompt_ids=prompt_ids,
                output_ids=output_ids,
                logprobs=_own_logprobs(member(output, "logprobs"), output_ids),
                cached_tokens=count("num_cached_tokens", member(reply, "num_cached_tokens") or 0),
                finish_reason=member(output, "finish_reason"),
                versions=member(output, "weight_versions"),
            )
        )
    return choices


def _own_logprobs(by_position: Any, output_ids: Sequence[Any]) -> list[Any] | None:
    """Each position maps the sampled token, and the likeliest ones, to a `Logprob`. JSON turns the keys to text."""
    if by_position is None or not len(sequence("logprobs", by_position)):
        return None
    try:
        own = (entry.get(token, entry.get(str(token))) for entry, token in zip(by_position, output_ids, strict=True))
        return [first_of(member(value, "logprob"), value) for value in own]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError("logprobs must map token ids to logprobs, once for each generated token") from error


def _experts(reply: Any, choice: Any, shape: ModelShape) -> NDArray[Any] | None:
    payload = member(choice, FIELD)
    if payload is None:
        if member(reply, _PROMPT_FIELD) is not None:  # a choice of one token has no rows of its own
            return np.empty(0, np.int8)
        if member(choice, "finish_reason") == "abort":
            return None
        raise fields.no_routing(REMEDY)
    return _array(payload, shape)


def _array(payload: Any, shape: ModelShape) -> NDArray[Any]:
    if isinstance(payload, np.ndarray | list):
        return np.atleast_1d(validation.array(FIELD, payload, "iu"))
    return read_npy(decode_base64(payload, shape))


def _counts_from_rows(reply: Any, experts: list[NDArray[Any] | None]) -> list[tuple[int, int]]:
    """Choices of one prompt share their start, so the usage's sum and the row counts give each one's length."""
    prompt, total = member(reply, "usage", "prompt_tokens"), member(reply, "usage", "completion_tokens")
    rows = [len(each) for each in experts if each is not None]
    if prompt is None or total is None or len(rows) < len(experts) or not fields.has_one_prompt(reply):
        raise InputError("the reply does not tell how long each choice is: set return_token_ids=true in the request")
    prompt_rows, spare = divmod(sum(rows) - count("completion_tokens", total), len(rows))
    if spare or prompt_rows > min(rows):
        raise InputError(f"the choices' {rows} rows of routed_experts do not fit their {total} generated tokens")
    return [(count("prompt_tokens", prompt), each - prompt_rows) for each in rows]
