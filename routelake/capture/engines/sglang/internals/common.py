"""What the hooks in the front end and in a scheduler share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers import io_struct

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.models.config import read_shape

Hook = Callable[..., Any]
HOOKS: dict[str, Hook] = {}


class Command(io_struct.BaseReq, kw_only=True):  # type: ignore[misc, call-arg]
    ticket: str
    action: str
    value: int | None


class Answer(io_struct.BaseReq, kw_only=True):  # type: ignore[misc, call-arg]
    ticket: str
    rank: int
    stats: dict[str, int | float]
    error: str | None


def around(target: str) -> Callable[[Hook], Hook]:
    return partial(HOOKS.setdefault, target)


def shape_of(config: Any) -> ModelShape:
    if not config.is_generation or config.is_encoder_decoder:
        raise InputError("only a decoder that generates text can be recorded")
    shape = read_shape(config.hf_config)
    if getattr(config.hf_text_config, "num_experts_per_tok", None) != shape.top_k:
        raise InputError("SGLang cannot report this model's routing: its config has no num_experts_per_tok")
    return shape
