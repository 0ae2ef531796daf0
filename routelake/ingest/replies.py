"""Storing any engine's reply with one call."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.branches import append_branching
from routelake.ingest.engines import fastdeploy, sglang, vllm
from routelake.ingest.engines.choice import Choice, first_of, member, no_routing
from routelake.ingest.engines.request_body import with_prompts, with_request
from routelake.ingest.engines.streams import SSE_FIELD, StreamJoiner
from routelake.ingest.prepared_append import PreparedAppend, Tags, prepare
from routelake.ingest.wrong_rows.row_checker import checker_of
from routelake.lake.format.metadata import takes_keywords_of
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer_process import AnyWriter

UNROUTED_API = (
    "the engines send no routing through the Responses or the Messages API: use chat, completions or generate"
)


class Engine(Protocol):
    REMEDY: str  # how to make it send routing

    def id_bytes(self, shape: ModelShape) -> int: ...
    def recognizes(self, reply: Any) -> bool: ...
    def read(self, reply: Any, shape: ModelShape) -> list[Choice]: ...


ENGINES: dict[str, Engine] = {"vllm": vllm, "sglang": sglang, "fastdeploy": fastdeploy}


@takes_keywords_of(Tags)
def store_reply(
    writer: AnyWriter,
    reply: Any,
    *,
    request: Any = None,
    prompt_token_ids: Any = None,
    host_cache: bool = False,
    only_last_turn: bool = False,
    branch: bool = False,
    **tags: Any,
) -> list[str]:
    """Append every choice of a vLLM, SGLang or FastDeploy reply, and return their request ids.

    `reply` is an engine's output object, its JSON (parsed or not), an `openai` client's object, a stream, or a list
    of those.
    The same `request_id` on each turn joins the turns; where there are several choices, each gets `#{index}` added.
    `prompt_token_ids` serves where the reply has none. If anything is refused, nothing is stored.

    Rows that cannot be the model's routing are stored as missing, with a warning. Two keywords help to tell them:
    `request`, the body that the engine was sent, and `host_cache`, which says that SGLang's hierarchical cache is on.

    Like `Writer.append`, it does not wait for the store unless the writer is full. `only_last_turn` does wait: it
    commits, and then deletes the turn before each FastDeploy rollout id. So does `branch`: it reads what the id holds,
    and stores a turn whose tokens differ as a branch, under a new id, where it would otherwise be a conflict.
    """
    if not isinstance(writer, AnyWriter):
        raise InputError(f"the first argument must be a writer, from run.writer(), not {type(writer).__name__}")
    request = _parsed(request, "request")
    choices = with_request(with_prompts(read_choices(reply, writer.run.shape), prompt_token_ids), request)
    if host_cache:
        checker_of(writer.run).host_cache.in_use = True
    appends = prepare_all(writer.run, choices, Tags(**tags))
    earlier = earlier_turns(appends) if only_last_turn else []
    appends = append_all(writer, appends, validation.flag("branch", branch))
    if earlier:
        writer.flush()
        writer.run.delete(earlier)
    return [each.request_id for each in appends]


@takes_keywords_of(Tags)
async def astore_reply(
    writer: AnyWriter,
    reply: Any,
    *,
    request: Any = None,
    prompt_token_ids: Any = None,
    host_cache: bool = False,
    only_last_turn: bool = False,
    branch: bool = False,
    **tags: Any,
) -> list[str]:
    """`store_reply` for an event loop: decoding, and any wait for the writer, happen in a thread."""
    if isinstance(reply, AsyncIterator):
        reply = iter([event async for event in reply])
    options = {"request": request, "prompt_token_ids": prompt_token_ids, "host_cache": host_cache, "branch": branch}
    return await asyncio.to_thread(store_reply, writer, reply, only_last_turn=only_last_turn, **options, **tags)


def read_choices(reply: Any, shape: ModelShape, engine: str | None = None) -> list[Choice]:
    """The choices of a reply, a stream, or a list of those. With `engine`, another engine's reply is refused."""
    joiner = StreamJoiner()
    replies = [*_joined(reply, joiner), *joiner.end()]
    indexes = [member(each, "index") for each in replies]
    if all(isinstance(index, int) for index in indexes) and sorted(indexes) == list(range(len(replies))):
        replies.sort(key=lambda each: member(each, "index"))  # a streamed batch finishes in any order
    choices = [choice for each in replies for choice in _engine_of(each, engine).read(each, shape)]
    if not choices:
        raise InputError("the reply has no choices")
    return choices


def prepare_all(run: Run, choices: list[Choice], tags: Tags, prefix: str = "") -> list[PreparedAppend]:
    appends = []
    if prefix and tags.parent is not None:
        tags = replace(tags, parent=prefix + validation.text("parent", tags.parent))
    own_id = None if tags.request_id is None else validation.text("request_id", tags.request_id)
    # In a list of replies the indexes start again, so under the caller's one id the choices are counted through.
    numbered = len(choices) == 1 or len({choice.index for choice in choices} - {None}) == len(choices)
    for number, choice in enumerate(choices):
        if own_id is None and choice.request_id is None:
            raise InputError("the reply has no id: give it a request_id")
        base = prefix + (own_id or validation.text("the reply's id", choice.request_id))
        index = number if own_id and not numbered else choice.index
        appends.append(prepare(run, base if index is None else f"{base}#{index}", choice, tags))
    if len({each.request_id for each in appends}) < len(appends):
        raise InputError("two choices of the reply have the same id and index: give it a request_id")
    return appends


def append_all(writer: AnyWriter, appends: list[PreparedAppend], branch: bool) -> list[PreparedAppend]:
    """Returns them as they were stored."""
    if branch:
        appends = append_branching(writer, appends)
    else:
        for each in appends:
            each.append_to(writer)
    for each in appends:
        each.warn(writer.run)
    return appends


def earlier_turns(appends: Iterable[PreparedAppend]) -> list[str]:
    """The ids that `only_last_turn` deletes once these are stored."""
    return [earlier for each in appends if (earlier := rollout_of(each.request_id).earlier_turn())]


def rollout_of(request_id: str) -> fastdeploy.Rollout:
    if rollout := fastdeploy.Rollout.parse(request_id):
        return rollout
    raise InputError(f"only_last_turn needs ids that end in :generation:turn:segment, all numbers, not {request_id!r}")


def _joined(reply: Any, joiner: StreamJoiner, nested: bool = False) -> Iterator[Any]:
    """The whole replies in any form that a caller may have. `nested` is true of a list's or a stream's items."""
    if isinstance(reply, bytes | bytearray) and SSE_FIELD.match(reply[:6].decode("latin1")):
        reply = reply.decode(errors="surrogateescape")
    if isinstance(reply, str) and SSE_FIELD.match(reply.lstrip("\ufeff\r\n")):
        for line in io.StringIO(reply.lstrip("\ufeff"), None):
            yield from joiner.add_line(line)
    elif not (nested and isinstance(reply, str | bytes) and not reply.strip()):
        reply = _parsed(reply, "reply")
        if not nested and isinstance(reply, list | tuple | Iterator):
            for each in reply:
                yield from _joined(each, joiner, nested=True)
        else:
            yield from joiner.add(reply)


def _parsed(value: Any, name: str) -> Any:
    """JSON text and pydantic objects, such as the `openai` client's, as dicts."""
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    if not isinstance(value, str | bytes | bytearray):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {name} is not valid JSON: {error}") from error


def _engine_of(reply: Any, expected: str | None) -> Engine:
    if isinstance(reply, InputError):
        raise reply
    kind = member(reply, "object")
    if error := member(reply, "error") or (kind == "error" and reply):
        raise InputError(f"the reply is the engine's error: {str(first_of(member(error, 'message'), error))[:300]}")
    if kind == "response" or str(member(reply, "type")).startswith(("response.", "message")):
        raise InputError(UNROUTED_API)
    if isinstance(reply, AsyncIterator):
        raise InputError("this is an asynchronous stream: give it to astore_reply")
    if first_of(*(member(reply, name) for name in ("choices", "outputs", "meta_info"))) is None:
        what = f"its keys are {', '.join(map(str, reply))[:200]}" if isinstance(reply, dict) else repr(reply)[:60]
        raise InputError(f"this is not a reply of vLLM, SGLang or FastDeploy, which has choices or meta_info: {what}")
    found = [name for name, engine in ENGINES.items() if engine.recognizes(reply)]
    if expected and found and expected not in found:
        raise InputError(f"this reply is in the format of {found[0]}, not {expected}")
    if not expected and not found:
        raise no_routing("; or ".join(engine.REMEDY for engine in ENGINES.values()))
    return ENGINES[expected or found[0]]
