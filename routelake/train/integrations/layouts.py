"""Routing as verl, slime, SkyRL and NeMo-RL take it, each under that trainer's own keys.

All four index layers by the model's own numbers, so dense layers are there, as zeros.
Letters: B requests, N tokens in one, S positions in a row, K top-k.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.routing import Routing
from routelake.train.data.collation import check_routings
from routelake.validation import whole_number


def to_verl(
    routings: Iterable[Routing],
    prompt_length: int,
    response_length: int,
    *,
    prompt_tokens: Sequence[int] | None = None,
    fill_gaps: bool = False,
) -> dict[str, torch.Tensor]:
    """`routed_experts`, int16 [B, prompt_length + response_length, layers, K], with zeros where there is no row.

    Prompts are padded on the left, and responses padded or cut on the right. A prompt ends before its request's first
    sampled token, unless `prompt_tokens` gives each one's length.
    """
    routings = _whole(routings)
    width = whole_number("prompt_length", prompt_length, 1) + whole_number("response_length", response_length)
    prompts = [_prompt_tokens(routing) for routing in routings] if prompt_tokens is None else list(prompt_tokens)
    if len(prompts) != len(routings):
        raise InputError(f"prompt_tokens has {len(prompts)} lengths for {len(routings)} requests")
    shape = routings[0].shape
    experts = np.zeros((len(routings), width, shape.num_layers, shape.top_k), np.int16)
    for row, routing, prompt in zip(experts, routings, prompts, strict=True):
        if whole_number("each of prompt_tokens", prompt, 0, len(routing.valid)) > prompt_length:
            raise InputError(
                f"request {routing.request_id!r} has a prompt of {prompt} tokens, more than prompt_length="
                f"{prompt_length}; without its first tokens the routing would be another sequence's"
            )
        length = min(len(routing.valid), prompt + response_length)
        _refuse_gaps(routing, length, "verl", fill_gaps)
        _place(routing, _num_rows(routing, length), row[prompt_length - prompt :])
    return {"routed_experts": torch.from_numpy(experts)}


def to_slime(routings: Iterable[Routing], *, fill_gaps: bool = False) -> dict[str, list[NDArray[np.int32]]]:
    """`rollout_routed_experts`: for each request an int32 array of exactly [N - 1, layers, K]. miles takes it too."""
    arrays = []
    for routing in _whole(routings):
        length = len(routing.valid)
        _refuse_gaps(routing, length, "slime", fill_gaps)
        arrays.append(np.zeros((length - 1, routing.shape.num_layers, routing.shape.top_k), np.int32))
        _place(routing, length - 1, arrays[-1])
    return {"rollout_routed_experts": arrays}


def to_skyrl(routings: Iterable[Routing], *, fill_gaps: bool = False) -> dict[str, torch.Tensor]:
    """`rollout_expert_indices`, int16 [B, S, layers, K], padded on the left, and `router_padding_mask` [B, S].

    The mask is true where there is no routing. It keeps those rows out of the routers' statistics, but they are
    still forced, so it does not make a gap harmless.
    """
    routings = _whole(routings)
    shape, width = routings[0].shape, max(len(routing.valid) for routing in routings)
    experts = np.empty((len(routings), width, shape.num_layers, shape.top_k), np.int16)
    experts[...] = np.arange(shape.top_k)
    padding = np.ones((len(routings), width), bool)
    for row, routing in enumerate(routings):
        length = len(routing.valid)
        _refuse_gaps(routing, length, "SkyRL", fill_gaps)
        _place(routing, _num_rows(routing, length), experts[row, width - length :])
        padding[row, width - length :] = ~routing.valid
    return {"rollout_expert_indices": torch.from_numpy(experts), "router_padding_mask": torch.from_numpy(padding)}


def to_nemo_rl(routings: Iterable[Routing]) -> dict[str, list[torch.Tensor]]:
    """`routed_experts`: for each request int16 [N, layers, K]. A gap is all -1, which NeMo-RL routes natively."""
    tensors = []
    for routing in _whole(routings):
        length = len(routing.valid)
        experts = np.empty((length, routing.shape.num_layers, routing.shape.top_k), np.int16)
        experts[-1] = np.arange(routing.shape.top_k)
        _place(routing, _num_rows(routing, length), experts)
        experts[np.flatnonzero(~routing.valid[:-1])] = -1
        tensors.append(torch.from_numpy(experts))
    return {"routed_experts": tensors}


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


def _prompt_tokens(routing: Routing) -> int:
    if not routing.sampled.any():
        raise InputError(f"request {routing.request_id!r} has no sampled token to end its prompt: pass prompt_tokens")
    return int(routing.sampled.argmax())


def _refuse_gaps(routing: Routing, length: int, trainer: str, fill_gaps: bool) -> None:
    """The last of the `length` tokens needs no row: nothing is predicted from it."""
    if not fill_gaps and not routing.valid[: length - 1].all():
        raise gap_error(routing.request_id, int(routing.valid.argmin()), trainer)


def _num_rows(routing: Routing, length: int) -> int:
    return length if length and routing.valid[length - 1] else max(length - 1, 0)


def _place(routing: Routing, num_rows: int, experts: NDArray[Any]) -> None:
    """Write the first rows into `experts` [positions, all layers, K]."""
    if routing.layers == tuple(range(routing.shape.num_layers)):
        experts[:num_rows] = routing.experts[:num_rows]
    else:
        experts[:num_rows] = 0
        experts[:num_rows, list(routing.layers)] = routing.experts[:num_rows]
