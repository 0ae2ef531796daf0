"""Storing any engine's reply with one call."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines import fastdeploy, sglang, vllm
from routelake.ingest.engines.choice import STREAMED, Choice, first_of, is_sequence, member, no_routing, sequence
from routelake.ingest.prepared_append import Tags, Turn, prepare
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer import Writer


class Engine(Protocol):
    REMEDY: str  # how to make it send routing

    def id_bytes(self, shape: ModelShape) -> int: ...
    def recognizes(self, reply: Any) -> bool: ...
    def read(self, reply: Any, shape: ModelShape) -> list[Choice]: ...


ENGINES: dict[str, Engine] = {"vllm": vllm, "sglang": sglang, "fastdeploy": fastdeploy}


def store_reply(
    writer: Writer,
    reply: Any,
    *,
    request_id: str | None = None,
    prompt_token_ids: Any = None,
    step: int | None = None,
    policy_version: int | str | None = None,
    group: str | int | None = None,
    labels: Mapping[str, Any] | None = None,
    final: bool = True,
    only_last_turn: bool = False,
) -> list[str]:
    """Append every choice of a vLLM, SGLang or FastDeploy reply, and return their request ids.

    `reply` is an engine's output object, its JSON (parsed or not), an `openai` client's object, or a list of those.
    The same `request_id` on each turn joins the turns; where there are several choices, each gets `#{index}` added.
    `prompt_token_ids` serves where the reply has none. If anything is refused, nothing is stored.

    Like `Writer.append`, it does not wait for the store unless the writer is full. `only_last_turn` does wait: it
    commits, and then deletes the turn before each FastDeploy rollout id.
    """
    if not isinstance(writer, Writer):
        raise InputError(f"the first argument must be a writer, from run.writer(), not {type(writer).__name__}")
    tags = Tags(
        request_id=request_id, step=step, policy_version=policy_version, group=group, labels=labels, final=final
    )
    choices = with_prompts(read_choices(reply, writer.run.shape), prompt_token_ids)
    turns = prepare_all(writer.run, choices, tags)
    earlier = earlier_turns(turns) if only_last_turn else []
    for turn in turns:
        turn.append_to(writer)
    if earlier:
        writer.flush()
        writer.run.delete(earlier)
    return [turn.request_id for turn in turns]


async def astore_reply(
    writer: Writer,
    reply: Any,
    *,
    request_id: str | None = None,
    prompt_token_ids: Any = None,
    step: int | None = None,
    policy_version: int | str | None = None,
    group: str | int | None = None,
    labels: Mapping[str, Any] | None = None,
    final: bool = True,
    only_last_turn: bool = False,
) -> list[str]:
    """`store_reply` for an event loop: decoding, and any wait for the writer, happen in a thread."""
    return await asyncio.to_thread(store_reply, **locals())


def read_choices(reply: Any, shape: ModelShape, engine: str | None = None) -> list[Choice]:
    """The choices of a reply, or of a list of replies. With `engine`, another engine's reply is refused."""
    reply = _plain(reply)
    replies = [_plain(each) for each in reply] if isinstance(reply, list | tuple) else [reply]
    choices = [choice for each in replies for choice in _engine_of(each, engine).read(each, shape)]
    if not choices:
        raise InputError("the reply has no choices")
    return choices


def with_prompts(choices: list[Choice], prompts: Any) -> list[Choice]:
    """Fill in the prompts' ids from one list of them, or from one for each prompt, whose choices follow each other."""
    if prompts is None or all(choice.prompt_ids is not None for choice in choices):
        return choices
    given = sequence("prompt_token_ids", prompts)
    each = given if len(given) and is_sequence(given[0]) else [given]
    if len(choices) % len(each):
        raise InputError(f"prompt_token_ids has {len(each)} prompts for {len(choices)} choices")
    return [choice.with_prompt(each[number * len(each) // len(choices)]) for number, choice in enumerate(choices)]


def prepare_all(run: Run, choices: list[Choice], tags: Tags, prefix: str = "") -> list[Turn]:
    turns = []
    own_id = None if tags.request_id is None else validation.text("request_id", tags.request_id)
    # In a list of replies the indexes start again, so under the caller's one id the choices are counted through.
    numbered = len(choices) == 1 or len({choice.index for choice in choices} - {None}) == len(choices)
    for number, choice in enumerate(choices):
        if own_id is None and choice.request_id is None:
            raise InputError("the reply has no id: give it a request_id")
        base = prefix + (own_id or validation.text("the reply's id", choice.request_id))
        index = number if own_id and not numbered else choice.index
        turns.append(prepare(run, base if index is None else f"{base}#{index}", choice, tags))
    if len({turn.request_id for turn in turns}) < len(turns):
        raise InputError("two choices of the reply have the same id and index: give it a request_id")
    return turns


def earlier_turns(turns: Iterable[Turn]) -> list[str]:
    """The ids that `only_last_turn` deletes once these are stored."""
    return [earlier for turn in turns if (earlier := rollout_of(turn.request_id).earlier_turn())]


def rollout_of(request_id: str) -> fastdeploy.Rollout:
    if rollout := fastdeploy.Rollout.parse(request_id):
        return rollout
    raise InputError(f"only_last_turn needs ids that end in :generation:turn:segment, all numbers, not {request_id!r}")


def _plain(reply: Any) -> Any:
    """JSON text and pydantic objects, such as the `openai` client's, as dicts."""
    if hasattr(reply, "model_dump"):
        return reply.model_dump(warnings=False)
    if not isinstance(reply, str | bytes | bytearray):
        return reply
    if reply[:5] in ("data:", b"data:"):
        raise InputError(STREAMED)
    try:
        return json.loads(reply)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the reply is not valid JSON: {error}") from error


def _engine_of(reply: Any, expected: str | None) -> Engine:
    kind = member(reply, "object")
    if error := member(reply, "error") or (kind == "error" and reply):
        raise InputError(f"the reply is the engine's error: {str(first_of(member(error, 'message'), error))[:300]}")
    if kind == "chat.completion.chunk" or hasattr(reply, "__next__") or hasattr(reply, "__anext__"):
        raise InputError(STREAMED)
    if first_of(*(member(reply, name) for name in ("choices", "outputs", "meta_info"))) is None:
        what = f"its keys are {', '.join(map(str, reply))[:200]}" if isinstance(reply, dict) else repr(reply)[:60]
        raise InputError(f"this is not a reply of vLLM, SGLang or FastDeploy, which has choices or meta_info: {what}")
    found = [name for name, engine in ENGINES.items() if engine.recognizes(reply)]
    if expected and found and expected not in found:
        raise InputError(f"this reply is in the format of {found[0]}, not {expected}")
    if not expected and not found:
        raise no_routing("; or ".join(engine.REMEDY for engine in ENGINES.values()))
    return ENGINES[expected or found[0]]
