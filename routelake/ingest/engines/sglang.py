"""SGLang's replies: /generate and `Engine.generate`, and its OpenAI routes.

The routing is base64 of raw int32 [N - 1 - start, all layers, K], with nothing to say what the shape is.
"""

from typing import Any

from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.ingest.engines import choice as fields
from routelake.ingest.engines.choice import FIELD, CacheHit, Choice, count, first_of, member, sequence
from routelake.ingest.engines.payload import decode_base64, is_npy
from routelake.lake.shape import ModelShape

REMEDY = "start SGLang with --enable-return-routed-experts, and set return_routed_experts=true in the request"


def id_bytes(shape: ModelShape) -> int:
    return 4


def recognizes(reply: Any) -> bool:
    marks = member(reply, "meta_info"), member(reply, "sglext"), member(reply, "metadata", "weight_version")
    choices = member(reply, "choices")
    return first_of(*marks) is not None or (
        isinstance(choices, list) and any(member(choice, "meta_info") is not None for choice in choices)
    )


def read(reply: Any, shape: ModelShape) -> list[Choice]:
    if member(reply, "meta_info") is not None:
        meta, ids = member(reply, "meta_info"), (member(reply, "prompt_token_ids"), member(reply, "output_ids"))
        return [_from_meta_info(meta, shape, member(meta, "id"), None, *ids, None)]
    choices, request_id = fields.choices_of(reply), member(reply, "id")
    outputs = sequence("sglext.output_ids", first_of(member(reply, "sglext", "output_ids"), []))
    read = []
    for number, choice in enumerate(choices):
        index, logprobs = fields.index_of(choice, number, len(choices)), fields.openai_logprobs(choice)
        prompt_ids = first_of(member(choice, "prompt_token_ids"), member(reply, "sglext", "input_ids"))
        output_ids = first_of(
            member(choice, "response_token_ids"), member(choice, "token_ids"), *outputs[number : number + 1]
        )
        if (meta := member(choice, "meta_info")) is not None:
            read.append(_from_meta_info(meta, shape, request_id, index, prompt_ids, output_ids, logprobs))
            continue
        payload, finish_reason = member(reply, "sglext", FIELD), member(choice, "finish_reason")
        experts = _experts(payload, finish_reason, shape)
        if len(choices) > 1:
            raise InputError(
                f"SGLang sent the routing of only the first of {len(choices)} choices: "
                "set return_meta_info=true in a chat request, or use /generate"
            )
        if not (counts := fields.token_counts(reply, prompt_ids, output_ids)):
            raise InputError(
                "the reply has neither usage nor token ids, so the rows cannot be placed: "
                "for a stream, set stream_options.include_usage=true"
            )
        extension, cached = member(reply, "sglext"), member(reply, "usage", "prompt_tokens_details", "cached_tokens")
        read.append(
            Choice(
                request_id=request_id,
                payload=payload,
                experts=experts,
                prompt_tokens=counts[0],
                output_tokens=counts[1],
                prompt_ids=prompt_ids,
                output_ids=output_ids,
                logprobs=logprobs,
                cached_tokens=fields.cached_tokens(reply),
                finish_reason=finish_reason,
                cache_hit=_cache_hit(member(extension, "cached_tokens_details"), cached, counts[0]),
                speculated=bool(member(extension, "spec_tokens_details")),
                **_versions(member(reply, "metadata")),
            )
        )
    return read


def _from_meta_info(
    meta: Any, shape: ModelShape, request_id: Any, index: int | None, prompt_ids: Any, output_ids: Any, logprobs: Any
) -> Choice:
    finish_reason = first_of(member(meta, "finish_reason", "type"), member(meta, "finish_reason"))
    experts = _experts(member(meta, FIELD), finish_reason, shape)
    prompt_tokens = member(meta, "prompt_tokens")
    if experts is None and not prompt_tokens:  # SGLang does not count the prompt of a request aborted in its queue
        prompt_tokens = fields.length("prompt_token_ids", prompt_ids) or 0
    prompt_tokens = count("prompt_tokens", prompt_tokens)
    own_logprobs, sampled_ids = _columns(meta, "output_token_logprobs")
    scored_ids = _columns(meta, "input_token_logprobs")[1]
    if prompt_ids is None and scored_ids and len(scored_ids) == prompt_tokens:  # with logprob_start_len=0
        prompt_ids = scored_ids
    cached = member(meta, "cached_tokens")
    retracted = bool(member(meta, "num_retractions") or member(meta, "total_retractions"))
    return Choice(
        request_id=request_id,
        index=index,
        payload=member(meta, FIELD),
        experts=experts,
        prompt_tokens=prompt_tokens,
        output_tokens=count("completion_tokens", member(meta, "completion_tokens")),
        prompt_ids=prompt_ids,
        output_ids=first_of(sampled_ids, output_ids),
        logprobs=first_of(own_logprobs, logprobs),
        cached_tokens=count("cached_tokens", cached or 0),
        finish_reason=finish_reason,
        # What a retracted request found in the cache the second time is not counted.
        cache_hit=_cache_hit(member(meta, "cached_tokens_details"), None if retracted else cached, prompt_tokens),
        retracted=retracted,
        speculated=bool(member(meta, "spec_verify_ct")),
        **_versions(meta),
    )


def _columns(meta: Any, name: str) -> tuple[list[Any] | None, list[Any] | None]:
    """The logprobs and the token ids of a list of (logprob, token id, text)."""
    if not (entries := member(meta, name)):
        return None, None
    try:
        return [entry[0] for entry in entries], [entry[1] for entry in entries]
    except (LookupError, TypeError) as error:
        raise InputError(f"{name} must be a list of (logprob, token id, text)") from error


def _versions(owner: Any) -> dict[str, Any]:
    version, spans = member(owner, "weight_version"), member(owner, "weight_versions")
    return {
        "versions": spans or (None if version is None else str(version)),
        "prompt_versions": member(owner, "prefill_weight_versions"),
        "cuts_drafts": spans is not None,  # SGLang did so for months before it began to send spans
    }


def _cache_hit(details: Any, cached_tokens: Any, prompt_tokens: int) -> CacheHit:
    """A hit is served by the device first, then by the host, then by storage, which is named only where it is on."""
    device, host, storage = (
        count(f"cached_tokens_details.{tier}", member(details, tier) or 0) for tier in ("device", "host", "storage")
    )
    stop = max(count("cached_tokens", first_of(cached_tokens, prompt_tokens)), device + host + storage)
    return CacheHit(stop, device if host or storage else stop, bool(host) or member(details, "storage") is not None)


def _experts(payload: Any, finish_reason: Any, shape: ModelShape) -> NDArray[Any] | None:
    if finish_reason == "abort" and not payload:  # empty text, where it was aborted in the queue
        return None
    if payload is None:
        raise fields.no_routing(REMEDY)
    data = decode_base64(payload, shape)
    if is_npy(data):
        raise InputError("routed_experts is a .npy array, as vLLM sends, not SGLang's raw int32")
    if len(data) % (4 * shape.num_layers * shape.top_k):
        raise InputError(
            f"routed_experts has {len(data):,} bytes, which is no whole number of rows of int32 "
            f"[{shape.num_layers}, {shape.top_k}]: is the model's shape right?"
        )
    return data.view("<i4").reshape(-1, shape.num_layers, shape.top_k)
