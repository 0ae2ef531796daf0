"""A request at the length that a trainer has for it, which may have cut its end or added to it."""

from dataclasses import replace
from typing import Any

import numpy as np

from routelake.lake.routing import Routing, filler
from routelake.lake.shape import ModelShape

_UNKNOWN = {"token_ids": -1, "valid": False, "sampled": False, "logprobs": np.nan, "policy_version": -1}


def resized(routing: Routing, length: int) -> Routing:
    """The first `length` positions. Those that the lake does not have are unknown, and not valid."""
    held = len(routing.valid)
    if length <= held:
        return replace(routing, **{name: getattr(routing, name)[:length] for name in (*_UNKNOWN, "experts")})
    columns: dict[str, Any] = {
        name: np.pad(getattr(routing, name), (0, length - held), constant_values=unknown)
        for name, unknown in _UNKNOWN.items()
    }
    added = filler(routing.start + np.arange(held, length), routing.layers, routing.shape)
    return replace(routing, experts=np.concatenate([routing.experts, added]), **columns)


def blank(request_id: str, shape: ModelShape) -> Routing:
    """A request of no tokens, in place of one that the lake does not have."""
    layers = tuple(shape.moe_layers)
    return Routing(
        request_id=request_id,
        token_ids=np.empty(0, np.int64),
        experts=np.empty((0, len(layers), shape.top_k), shape.dtype),
        valid=np.empty(0, bool),
        sampled=np.empty(0, bool),
        logprobs=np.empty(0, np.float32),
        policy_version=np.empty(0, np.int64),
        complete=False,
        shape=shape,
        layers=layers,
        start=0,
        num_tokens=0,
        step=None,
        group=None,
        labels={},
        annotations={},
        finish_reason=None,
    )
