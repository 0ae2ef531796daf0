"""What a caller says of a reply, and a choice made ready for the writer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines.choice import Choice
from routelake.ingest.engines.payload import LIMIT_TOKENS
from routelake.lake.format.segment import Segment, build_segment
from routelake.lake.internal import manifest_of
from routelake.lake.run import Run
from routelake.lake.write.writer import Writer


@dataclass(frozen=True, kw_only=True)
class Tags:
    """All that the engine's reply cannot know."""

    request_id: str | None = None
    step: int | None = None
    policy_version: int | str | None = None
    group: str | int | None = None
    labels: Mapping[str, Any] | None = None
    final: bool = True


@dataclass(frozen=True)
class Turn:
    """A checked and packed call of `Writer.append`, so that a reply's choices are stored all or none."""

    segment: Segment
    token_ids: Any
    keywords: Mapping[str, Any]

    @property
    def request_id(self) -> str:
        return self.segment.info.request_id

    def append_to(self, writer: Writer) -> None:
        writer.append(self.request_id, self.token_ids, self.segment.rows, **self.keywords)


def prepare(run: Run, request_id: Any, choice: Choice, tags: Tags, phases: bool = True) -> Turn:
    """Without `phases`, the source does not say where the prompt ends."""
    request_id = validation.text("the request id", request_id)
    try:
        experts, shape = choice.experts, run.shape
        if choice.lacks_length:
            raise InputError("it was aborted, and the reply does not count its prompt: give prompt_token_ids")
        if experts is None:
            if choice.num_tokens > LIMIT_TOKENS:  # no payload bounds the rows that are made here
                raise InputError(f"it was aborted at {choice.num_tokens:,} tokens, past the limit of {LIMIT_TOKENS:,}")
            rows = max(choice.num_tokens - 1, 0), shape.num_moe_layers, shape.top_k
            experts = np.broadcast_to(np.int8(-1), rows)
        start, token_ids = choice.start(len(experts)), choice.token_ids()
        keywords: dict[str, Any] = {
            "start": start,
            "prompt_tokens": choice.prompt_tokens if phases else None,
            "cached_tokens": min(choice.cached_tokens, choice.prompt_tokens),
            "logprobs": choice.logprobs,
            "step": tags.step,
            "policy_version": choice.policy_version(start) if tags.policy_version is None else tags.policy_version,
            "group": choice.group if tags.group is None else tags.group,
            "labels": tags.labels,
            "final": tags.final,
            "finish_reason": choice.finish_reason,
            "missing_reason": "aborted" if choice.experts is None else None,
        }
        segment = build_segment(manifest_of(run), request_id, token_ids, experts, source=None, **keywords)
        return Turn(segment, token_ids, keywords)
    except InputError as error:
        raise InputError(f"request {request_id!r}: {error}") from None
