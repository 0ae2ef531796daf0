"""One sampled sequence of a reply, in the same terms for every engine, and the fields that the engines share.

Letters: P prompt tokens, G generated tokens, N = P + G.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake import validation
from routelake.errors import InputError
from routelake.lake.format.segment import UNKNOWN
from routelake.validation import whole_number

FIELD = "routed_experts"
_MAX_TOKENS = 1 << 26


@dataclass(frozen=True)
class CacheHit:
    """What SGLang says of the positions that its prefix cache served."""

    stop: int  # the whole prompt, where it does not say
    host_start: int  # from here to `stop`, they came from host memory or from storage
    has_host_cache: bool


@dataclass(frozen=True, kw_only=True)
class Choice:
    request_id: str | None  # the engine's
    index: int | None = None  # among its reply's choices, where there are several
    payload: Any  # as it stood in the reply
    experts: NDArray[Any] | None  # [rows, layers, K]; None for a request aborted before its first forward pass
    prompt_tokens: int
    output_tokens: int
    prompt_ids: Any = None
    output_ids: Any = None
    logprobs: Any = None
    cached_tokens: int = 0
    finish_reason: Any = None
    versions: Any = None  # one text, or spans over the output tokens
    prompt_versions: Any = None  # spans over the prompt's positions
    group: str | None = None
    asked_start: int | None = None  # known only from the request
    only_prefill: bool = False  # from the prefill server of disaggregated serving
    only_decode: bool = False
    cache_hit: CacheHit | None = None
    retracted: bool = False  # the engine dropped its KV on the way, and sends the rows that it computed again
    speculated: bool = False
    cuts_drafts: bool = False  # the engine is known to send no rows past the stop

    @property
    def num_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def lacks_length(self) -> bool:
        """It was aborted, and its reply does not count the prompt."""
        return self.experts is None and not self.prompt_tokens

    def with_prompt(self, ids: Any) -> "Choice":
        """With these ids for its prompt, unless the reply has its own."""
        if self.prompt_ids is not None:
            return self
        prompt_tokens = len(sequence("prompt_token_ids", ids)) if self.lacks_length else self.prompt_tokens
        return replace(self, prompt_ids=ids, prompt_tokens=prompt_tokens)

    def token_ids(self) -> NDArray[np.int32] | None:
        if self.prompt_ids is None or self.output_ids is None:
            return None
        parts = []
        for name, given, expected in (
            ("prompt", self.prompt_ids, self.prompt_tokens),
            ("generated", self.output_ids, self.output_tokens),
        ):
            ids = validation.array(f"the {name} token ids", given, "iu")
            if ids.shape != (expected,):
                raise InputError(f"the reply counts {expected} {name} tokens, but their ids are {list(ids.shape)}")
            parts.append(ids.astype(np.int64))
        return validation.token_ids(np.concatenate(parts))

    def policy_version(self, start: int) -> str | NDArray[np.int64] | None:
        """The engine's text, or a number for each row where the weights changed on the way."""
        if not self.prompt_versions and (self.versions is None or isinstance(self.versions, str)):
            return self.versions
        spans = self._sampling_spans()
        if not self.recomputed_rows():
            spans += _spans("prefill_weight_versions", self.prompt_versions or ())
        texts = list(dict.fromkeys(text for text, _, _ in spans))
        numbers = {text: number for text in texts if (number := validation.spelt_number(text)) is not None}
        if len(texts) < 2 or not numbers:
            return ",".join(texts) or None
        by_row = np.full(self.num_tokens, UNKNOWN, np.int64)
        for text, first, end in spans:
            by_row[first:end] = numbers.get(text, UNKNOWN)
        return by_row[start : self.num_tokens - 1]

    def recomputed_rows(self) -> int:
        """How many rows, from position 0, may have been computed by newer weights than those that sampled from them."""
        return max((first for _, first, _ in self._sampling_spans()), default=0) if self.retracted else 0

    def _sampling_spans(self) -> list[tuple[str, int, int]]:
        """By row: output token j was sampled by the pass of row P + j - 1, and the first one by the prompt's."""
        if isinstance(self.versions, str):
            return [(self.versions, 0, self.num_tokens)]
        shift, spans = self.prompt_tokens - 1, _spans("weight_versions", first_of(self.versions, ()))
        return [(text, first + shift if first else 0, end + shift) for text, first, end in spans]


def _spans(name: str, value: Any) -> list[tuple[str, int, int]]:
    return [
        (
            validation.label("a weight version", member(span, "version")),
            count("a weight version's start", member(span, "start")),
            count("a weight version's end", member(span, "end")),
        )
        for span in sequence(name, value)
    ]


def member(owner: Any, *path: str) -> Any:
    """A nested key or attribute, or None."""
    for name in path:
        if owner is None:
            break
        owner = owner.get(name) if type(owner) is dict or isinstance(owner, Mapping) else getattr(owner, name, None)
    return owner


def first_of(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def is_sequence(value: Any) -> bool:
    """A list, an array or a tensor."""
    return not isinstance(value, str | bytes) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0)


def sequence(name: str, value: Any) -> Sequence[Any]:
    if not is_sequence(value):
        raise InputError(f"{name} must be a list, not {str(value)[:40]!r}")
    return value  # type: ignore[no-any-return]


def length(name: str, value: Any) -> int | None:
    return None if value is None else len(sequence(name, value))


def count(name: str, value: Any) -> int:
    return whole_number(name, value, 0, _MAX_TOKENS)


def no_routing(remedy: str) -> InputError:
    return InputError(f"the reply holds no routing: {remedy}")


def choices_of(reply: Any) -> Sequence[Any]:
    choices = sequence("choices", member(reply, "choices"))
    if not choices:
        raise InputError("the reply has no choices")
    return choices


def index_of(choice: Any, position: int, num_choices: int) -> int | None:
    index = count("a choice's index", first_of(member(choice, "index"), position))
    return index if index or num_choices > 1 else None


def openai_logprobs(choice: Any) -> list[Any] | None:
    """Each token's own logprob, from a chat or a completions choice."""
    if (content := member(choice, "logprobs", "content")) is not None:
        try:
            return [entry["logprob"] for entry in content] or None
        except (KeyError, TypeError) as error:
            raise InputError("an entry of logprobs.content has no logprob") from error
    values = member(choice, "logprobs", "token_logprobs")
    return None if values is None else list(sequence("token_logprobs", values)) or None


def token_counts(reply: Any, prompt_ids: Any, output_ids: Any) -> tuple[int, int] | None:
    """P and G of one choice, if its ids or the reply's usage tell them. The usage is summed over the choices."""
    prompt, output = length("the prompt's token ids", prompt_ids), length("the generated token ids", output_ids)
    alone = len(choices_of(reply)) == 1
    if alone or has_one_prompt(reply):
        prompt = first_of(prompt, member(reply, "usage", "prompt_tokens"))
    if alone:
        output = first_of(output, member(reply, "usage", "completion_tokens"))
    if prompt is None or output is None:
        return None
    return count("prompt_tokens", prompt), count("completion_tokens", output)


def has_one_prompt(reply: Any) -> bool:
    """A completions request may bring several."""
    choices = choices_of(reply)
    prompt = member(choices[0], "prompt_token_ids")
    if prompt is None:
        return len(choices) == 1 or member(reply, "object") != "text_completion"
    return all(member(choice, "prompt_token_ids") == prompt for choice in choices[1:])


def cached_tokens(reply: Any) -> int:
    """With several prompts the usage does not say whose they are."""
    cached = member(reply, "usage", "prompt_tokens_details", "cached_tokens")
    return count("cached_tokens", cached) if cached is not None and has_one_prompt(reply) else 0
