"""FastDeploy's replies, and its rollout ids.

A reply's routing is base64 of raw bytes [N - 1 or N, MoE layers, K], with nothing to say what the shape or the type is.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.ingest.engines import choice as fields
from routelake.ingest.engines.choice import FIELD, Choice, first_of, member
from routelake.ingest.engines.payload import decode_base64
from routelake.lake.shape import ModelShape

REMEDY = (
    'start FastDeploy with --routing-replay-config \'{"enable_routing_replay": true, '
    '"routing_store_type": "response"}\''
)

_REPLY_ID = re.compile(r"(?:chat)?cmpl-(.*)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:_[0-9]+)?", re.DOTALL)
_ROLLOUT_ID = re.compile(r"(.*):([0-9]{1,18}):([0-9]{1,18}):([0-9]{1,18})", re.DOTALL)


@dataclass(frozen=True)
class Rollout:
    """The parts of `{prompt}:{generation}:{turn}:{segment}`."""

    prompt: str
    generation: str
    turn: int
    segment: str

    @classmethod
    def parse(cls, request_id: str) -> "Rollout | None":
        found = _ROLLOUT_ID.fullmatch(request_id)
        return cls(found[1], found[2], int(found[3]), found[4]) if found else None

    @property
    def conversation(self) -> tuple[str, str, str]:
        """What the turns of one rollout share."""
        return self.prompt, self.generation, self.segment

    def earlier_turn(self) -> str | None:
        return f"{self.prompt}:{self.generation}:{self.turn - 1}:{self.segment}" if self.turn else None


def group_of(request_id: str) -> str | None:
    rollout = Rollout.parse(request_id)
    return rollout.prompt if rollout else None


def id_bytes(shape: ModelShape) -> int:
    """FastDeploy's rule counts the shared experts too, of which the lake knows nothing. Its models have up to two."""
    return 1 if shape.num_experts + 3 <= 255 else 2


def recognizes(reply: Any) -> bool:
    return isinstance(reply, dict) and FIELD in reply


def read(reply: Any, shape: ModelShape) -> list[Choice]:
    choices, payload = fields.choices_of(reply), member(reply, FIELD)
    choice = choices[0]
    if payload is None and member(choice, "finish_reason") != "abort":
        raise fields.no_routing(REMEDY)
    if len(choices) > 1:
        raise InputError(
            f"FastDeploy sends one routing for {len(choices)} choices, and does not say whose it is: ask with n=1"
        )
    prompt_ids, output_ids = (
        first_of(member(choice, "message", name), member(choice, name))
        for name in ("prompt_token_ids", "completion_token_ids")
    )
    if not (counts := fields.token_counts(reply, prompt_ids, output_ids)):
        raise InputError("the reply has neither usage nor token ids, so the rows cannot be placed")
    request_id = member(reply, "id")
    found = _REPLY_ID.fullmatch(request_id) if isinstance(request_id, str) else None
    group = group_of(found[1]) if found else None
    return [
        Choice(
            request_id=found[1] if found and group is not None else request_id,
            payload=payload,
            experts=None if payload is None else _experts(decode_base64(payload, shape), sum(counts), shape),
            prompt_tokens=counts[0],
            output_tokens=counts[1],
            prompt_ids=prompt_ids,
            output_ids=output_ids,
            logprobs=fields.openai_logprobs(choice),
            cached_tokens=fields.cached_tokens(reply),
            finish_reason=member(choice, "finish_reason"),
            group=group,
        )
    ]


def signed(ids: NDArray[Any], shape: ModelShape) -> NDArray[Any]:
    """The ids with -1 where FastDeploy left its fill value, which in an unsigned type is the largest."""
    fill = np.iinfo(ids.dtype).max
    if ids.dtype.kind == "i" or fill < shape.num_experts or not ids.size or ids.max() < fill:
        return ids
    wide = ids.astype(np.int16 if ids.itemsize == 1 else np.int32 if ids.itemsize == 2 else np.int64)
    wide[ids == fill] = -1
    return wide


def _experts(data: NDArray[np.uint8], num_tokens: int, shape: ModelShape) -> NDArray[Any]:
    """The token count tells the width of an id. Row N, where there is one, is stale: its token was never forwarded."""
    row_ids = shape.num_moe_layers * shape.top_k
    for width in (id_bytes(shape), 1, 2, 4, 8):
        for rows in (num_tokens - 1, num_tokens):
            if len(data) == rows * row_ids * width:
                ids = data.view(f"<{'u' if width < 4 else 'i'}{width}").reshape(rows, shape.num_moe_layers, shape.top_k)
                return signed(ids[: num_tokens - 1], shape)
    raise InputError(
        f"routed_experts has {len(data):,} bytes, which does not fit {num_tokens} tokens of "
        f"[{shape.num_moe_layers} MoE layers, {shape.top_k}] in any integer type: is the model's shape right?"
    )
