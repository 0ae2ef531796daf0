"""Routing as verl, slime, SkyRL and NeMo-RL take it, each under that trainer's own keys.

All four index layers by the model's own numbers, so dense layers are there, as zeros. A trainer's sequence may be
longer than the lake's, by an EOS or a tool's answer, or cut short. So each layout can be told the trainer's own tokens.
Letters: B requests, N tokens in one, S positions in a row, K top-k.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.routing import Routing
from routelake.train.data.collation import check_routings
from routelake.validation import whole_number

logger = logging.getLogger("routelake.train")


def to_verl(
    routings: Iterable[Routing],
    prompt_length: int | None = None,
    response_length: int | None = None,
    *,
    prompt_tokens: Sequence[int] | None = None,
    fill_gaps: bool = False,
    attention_mask: Any = None,
    input_ids: Any = None,
) -> dict[str, torch.Tensor]:
    """`routed_experts`, int16 [B, prompt_length + response_length, layers, K], with zeros where there is no row.

    Rows go where the trainer's `attention_mask` has its tokens, and its `input_ids` are checked against the lake's.
    Without a mask, prompts are padded on the left, and responses padded or cut on the right. A prompt then ends before
    its request's first sampled token, unless `prompt_tokens` gives each one's length.

    verl's default trainer has no padding. With its jagged `input_ids`, or with no lengths, the result is jagged too:
    [B, N, layers, K], where N is each sequence's own length.
    """
    routings = _whole(routings)
    if getattr(input_ids, "is_nested", False) or (prompt_length is response_length is attention_mask is None):
        return {"routed_experts": _verl_jagged(routings, input_ids, fill_gaps)}
    prompt_length = whole_number("prompt_length", prompt_length, 1)
    width = prompt_length + whole_number("response_length", response_length)
    if attention_mask is None:
        attention_mask = _verl_mask(routings, prompt_length, width, prompt_tokens)
    elif np.shape(attention_mask)[1:] != (width,):
        raise InputError(f"attention_mask has shape {list(np.shape(attention_mask))}, not {width} columns")
    shape = routings[0].shape
    experts = np.zeros((len(routings), width, shape.num_layers, shape.top_k), np.int16)
    for row, routing, span in zip(experts, routings, _spans(routings, attention_mask, input_ids), strict=True):
        _refuse_gaps(routing, len(row[span]), "verl", fill_gaps)
        _place(routing, row[span])
    return {"routed_experts": torch.from_numpy(experts)}


def to_slime(
    routings: Iterable[Routing], *, fill_gaps: bool = False, token_ids: Sequence[Any] | None = None
) -> dict[str, list[NDArray[np.int32]]]:
    """`rollout_routed_experts`: for each request an int32 array of exactly [N - 1, layers, K]. miles takes it too.

    `token_ids` are the trainer's own sequences. They give each N, and are checked against the lake's.
    """
    routings, arrays = _whole(routings), []
    for routing, length in zip(routings, _lengths(routings, token_ids), strict=True):
        _refuse_gaps(routing, length, "slime", fill_gaps)
        experts = np.zeros((length, routing.shape.num_layers, routing.shape.top_k), np.int32)
        _place(routing, experts)
        arrays.append(experts[:-1])
    return {"rollout_routed_experts": arrays}


def to_skyrl(
    routings: Iterable[Routing], *, fill_gaps: bool = False, attention_mask: Any = None, input_ids: Any = None
) -> dict[str, torch.Tensor]:
    """`rollout_expert_indices`, int16 [B, S, layers, K], and `router_padding_mask` [B, S].

    Rows go where the trainer's `attention_mask` has its tokens, and its `input_ids` are checked against the lake's.
    Give the mask: without it the lake's sequences are padded on the left, which is off by one where SkyRL added an EOS.

    `router_padding_mask` is true where there is no routing. It keeps those rows out of the routers' statistics, but
    they are still forced, so it does not make a gap harmless.
    """
    routings = _whole(routings)
    if attention_mask is None:
        lengths = np.array([len(routing.valid) for routing in routings])
        attention_mask = np.arange(lengths.max())[::-1] < lengths[:, None]
        if input_ids is None and any(routing.finish_reason == "stop" for routing in routings):
            _warn_of_eos()
    spans, shape = _spans(routings, attention_mask, input_ids), routings[0].shape
    experts = np.empty((*np.shape(attention_mask), shape.num_layers, shape.top_k), np.int16)
    experts[...] = np.arange(shape.top_k)
    padding = np.ones(experts.shape[:2], bool)
    for row, (routing, span) in enumerate(zip(routings, spans, strict=True)):
        valid = routing.valid[: span.stop - span.start]
        _refuse_gaps(routing, len(valid), "SkyRL", fill_gaps)
        _place(routing, experts[row, span])
        padding[row, span][: len(valid)] = ~valid
    return {"rollout_expert_indices": torch.from_numpy(experts), "router_padding_mask": torch.from_numpy(padding)}


def to_nemo_rl(routings: Iterable[Routing], *, token_ids: Sequence[Any] | None = None) -> dict[str, list[torch.Tensor]]:
    """`routed_experts`: for each request int16 [N, layers, K]. A gap is all -1, which NeMo-RL routes natively.

    `token_ids` are the trainer's own sequences. They give each N, and are checked against the lake's.
    """
    routings, tensors = _whole(routings), []
    for routing, length in zip(routings, _lengths(routings, token_ids), strict=True):
        experts = np.empty((length, routing.shape.num_layers, routing.shape.top_k), np.int16)
        experts[-1] = np.arange(routing.shape.top_k)
        _place(routing, experts)
        experts[np.flatnonzero(~routing.valid[: length - 1])] = -1
        experts[len(routing.valid) : -1] = -1
        tensors.append(torch.from_numpy(experts))
    return {"routed_experts": tensors}


def jagged(sequences: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(list(sequences), layout=torch.jagged)


def gap_error(request_id: str, position: int, trainer: str) -> InputError:
    return InputError(
        f"request {request_id!r} has no routing at position {position}, and {trainer} cannot route one token "
        "natively: leave the request out, or pass fill_gaps=True to force filler experts there"
    )


def _whole(routings: Iterable[Routing]) -> list[Routing]:
    checked = check_routings(routings)
    for routing in checked:
        if routing.start or not len(routing.valid) or set(routing.layers) != set(routing.shape.moe_layers):
            raise InputError(
                f"request {routing.request_id!r} was read in part: a trainer's layout needs all layers, from position 0"
            )
    return checked


def _verl_jagged(routings: list[Routing], input_ids: Any, fill_gaps: bool) -> torch.Tensor:
    sequences = []
    token_ids = input_ids.unbind() if isinstance(input_ids, torch.Tensor) else input_ids
    for routing, length in zip(routings, _lengths(routings, token_ids), strict=True):
        _refuse_gaps(routing, length, "verl", fill_gaps)
        experts = np.zeros((length, routing.shape.num_layers, routing.shape.top_k), np.int16)
        _place(routing, experts)
        sequences.append(torch.from_numpy(experts))
    return jagged(sequences)


def _verl_mask(
    routings: list[Routing], prompt_length: int, width: int, prompt_tokens: Sequence[int] | None
) -> NDArray[np.bool_]:
    prompts = [_prompt_tokens(routing) for routing in routings] if prompt_tokens is None else list(prompt_tokens)
    if len(prompts) != len(routings):
        raise InputError(f"prompt_tokens has {len(prompts)} lengths for {len(routings)} requests")
    mask = np.zeros((len(routings), width), bool)
    for row, routing, prompt in zip(mask, routings, prompts, strict=True):
        if whole_number("each of prompt_tokens", prompt, 0, len(routing.valid)) > prompt_length:
            raise InputError(
                f"request {routing.request_id!r} has a prompt of {prompt} tokens, more than prompt_length="
                f"{prompt_length}; without its first tokens the routing would be another sequence's"
            )
        row[prompt_length - prompt :][: len(routing.valid)] = True
    return mask


def _prompt_tokens(routing: Routing) -> int:
    if not routing.sampled.any():
        raise InputError(f"request {routing.request_id!r} has no sampled token to end its prompt: pass prompt_tokens")
    return int(routing.sampled.argmax())


def _spans(routings: list[Routing], attention_mask: Any, input_ids: Any) -> list[slice]:
    """Where each request lies in its row of the trainer's batch."""
    mask = _integers("attention_mask", attention_mask, 2)
    if len(mask) != len(routings):
        raise InputError(f"attention_mask has {len(mask)} rows for {len(routings)} requests")
    spans = []
    for routing, row in zip(routings, mask, strict=True):
        if len(edges := np.flatnonzero(np.diff(row != 0, prepend=False, append=False))) not in (0, 2):
            raise InputError(f"the attention_mask of request {routing.request_id!r} has padding between its tokens")
        spans.append(slice(*edges) if len(edges) else slice(0, 0))
    if input_ids is not None:
        if (tokens := _integers("input_ids", input_ids, 2)).shape != mask.shape:
            raise InputError(f"input_ids has shape {list(tokens.shape)}, but the routing {list(mask.shape)}")
        for routing, row, span in zip(routings, tokens, spans, strict=True):
            _check_tokens(routing, row[span])
    return spans


def _lengths(routings: list[Routing], token_ids: Sequence[Any] | None) -> list[int]:
    if token_ids is None:
        return [len(routing.valid) for routing in routings]
    sequences = [_integers("each of token_ids", tokens, 1) for tokens in token_ids]
    if len(sequences) != len(routings):
        raise InputError(f"token_ids has {len(sequences)} sequences for {len(routings)} requests")
    for routing, tokens in zip(routings, sequences, strict=True):
        _check_tokens(routing, tokens)
    return [len(tokens) for tokens in sequences]


def _integers(name: str, values: Any, num_dims: int) -> NDArray[np.int64]:
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of integers: {error}") from error
    if tensor.dim() != num_dims or not tensor.numel():
        raise InputError(f"{name} must have {num_dims} dimension(s), none of them empty, not {list(tensor.shape)}")
    return tensor.cpu().long().numpy()


def _check_tokens(routing: Routing, tokens: NDArray[np.int64]) -> None:
    """A trainer may cut a sequence's end, or add to it. It may also put an EOS in place of the last token."""
    ours = routing.token_ids[: max(min(len(tokens), len(routing.valid)) - 1, 0)]
    if len(differing := np.flatnonzero((ours != tokens[: len(ours)]) & (ours >= 0))):
        position = differing[0]
        raise InputError(
            f"request {routing.request_id!r}, position {position}: the trainer has token {tokens[position]}, "
            f"but the routing was recorded for {ours[position]}"
        )


def _refuse_gaps(routing: Routing, length: int, trainer: str, fill_gaps: bool) -> None:
    """The last of the `length` tokens needs no row, nor does the lake's last: nothing sampled is predicted from it."""
    if not fill_gaps and not routing.valid[:-1][: max(length - 1, 0)].all():
        raise gap_error(routing.request_id, int(routing.valid.argmin()), trainer)


def _place(routing: Routing, experts: NDArray[Any]) -> None:
    """Fill `experts` [the trainer's tokens, all layers, K]. Its last row stays as it is, unless the lake has one."""
    length = min(len(experts), len(routing.valid))
    num_rows = length if length and routing.valid[length - 1] else max(length - 1, 0)
    if routing.layers == tuple(range(routing.shape.num_layers)):
        experts[:num_rows] = routing.experts[:num_rows]
    else:
        experts[:num_rows] = 0
        experts[:num_rows, list(routing.layers)] = routing.experts[:num_rows]
    experts[num_rows:-1] = np.arange(routing.shape.top_k)  # these are forced, so they must be distinct


@cache
def _warn_of_eos() -> None:
    logger.warning(
        "to_skyrl was given no attention_mask: if SkyRL appends an EOS to a rollout that ended on a stop string, "
        "all of that rollout's routing will be off by one token"
    )
