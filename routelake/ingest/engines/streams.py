"""Joining a stream's events into the reply that the engine would have sent whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from routelake.errors import InputError
from routelake.ingest.engines.choice import FIELD, count, first_of, member

DONE = "[DONE]"
NO_ROUTING = (
    "the stream holds no routing: vLLM sends none in a chat or completions stream, so send the request with "
    "stream=false; SGLang needs --enable-return-routed-experts, and return_routed_experts=true in the request"
)
CUT_SHORT = "the stream ends before its reply is finished, and routing comes only with the last events"
SSE_FIELD = re.compile(r"(?:data|event|id|retry)?:")

_UNFINISHED = re.compile(r'"finish_reason": ?null')
_GROWING = ("token_ids", "response_token_ids", "completion_token_ids")
_MAX_OPEN = 4096  # streams of /generate in which events take turns


class StreamJoiner:
    """Gives back whole replies, and an InputError in the place of a stream that cannot be stored."""

    def __init__(self) -> None:
        self._native: dict[str, dict[str, Any]] = {}  # SGLang's /generate: the unfinished replies, by id
        self._is_cumulative = False  # each of those events repeats all that came before
        self._reply: dict[str, Any] = {}  # the OpenAI routes: the fields of the one open stream
        self._choices: dict[int, dict[str, Any]] = {}
        self._ids: dict[int, Any] = {}  # SGLang gives each choice an id of its own

    def add_line(self, line: str) -> Iterator[Any]:
        """A line of server-sent events."""
        data = line[5:].strip() if line.startswith("data:") else ""
        if not data or (self._is_cumulative and _UNFINISHED.search(data)):  # parsing those would take quadratic time
            return
        try:
            event = data if data == DONE else json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InputError(f"an event of the stream is not valid JSON, or is cut short: {error}") from error
        yield from self.add(event, is_event=True)

    def add(self, value: Any, is_event: bool = False) -> Iterator[Any]:
        """An event, or a whole reply, which comes straight back."""
        try:
            if not isinstance(value, dict):
                yield from self.end() if isinstance(value, str) and value == DONE else [value]
            elif isinstance(value.get("meta_info"), dict):
                yield from self._add_native(value)
            elif isinstance(value.get("choices"), list) and (is_event or self._is_chunk(value)):
                yield from self._add_chunk(value)
            else:
                yield value
        except (InputError, TypeError, AttributeError) as error:
            yield InputError(f"an event of the stream is malformed: {error}")

    def end(self) -> Iterator[Any]:
        unfinished, self._native, self._is_cumulative = len(self._native), {}, False
        yield from [InputError(CUT_SHORT)] * unfinished
        yield from self._end_chunks()

    def _add_native(self, event: dict[str, Any]) -> Iterator[Any]:
        meta = event["meta_info"]
        if (earlier := self._native.pop(str(meta.get("id")), None)) is not None:
            total = count("completion_tokens", meta.get("completion_tokens"))
            self._is_cumulative = len(event.get("output_ids") or ()) == total > len(earlier.get("output_ids") or ()) > 0
            logprobs = _continued(earlier["meta_info"], meta, "output_token_logprobs", total)
            meta = _updated(earlier["meta_info"], meta) | logprobs
            event = _updated(earlier, event) | _continued(earlier, event, "output_ids", total) | {"meta_info": meta}
        if not _is_unfinished(meta):
            yield event
            return
        if earlier is None:  # the lists will grow, and are the caller's
            meta = meta | _continued({}, meta, "output_token_logprobs", 0)
            event = event | _continued({}, event, "output_ids", 0) | {"meta_info": meta}
        self._native[str(meta.get("id"))] = event
        if len(self._native) > _MAX_OPEN:
            del self._native[next(iter(self._native))]
            yield InputError(CUT_SHORT)

    def _is_chunk(self, value: dict[str, Any]) -> bool:
        if (kind := value.get("object")) in ("chat.completion.chunk", "chat.completion"):
            return bool(kind == "chat.completion.chunk")
        if _id_of(value) in self._ids.values():
            return True
        return FIELD not in value and "sglext" not in value and any(map(_is_unfinished, value["choices"]))

    def _add_chunk(self, chunk: dict[str, Any]) -> Iterator[Any]:
        own_id, deltas = _id_of(chunk), {count("index", each.get("index", 0)): each for each in chunk["choices"]}
        is_foreign = not deltas and own_id not in self._ids.values()
        if is_foreign or any(self._ids.get(index, own_id) != own_id for index in deltas):
            yield from self._end_chunks()
        extension = _updated(self._reply.get("sglext") or {}, chunk.get("sglext") or {})
        self._reply = _updated(self._reply, chunk) | {"id": self._reply.get("id", own_id), "sglext": extension or None}
        for index, delta in deltas.items():
            self._ids[index] = own_id
            choice = self._choices.setdefault(index, {"logprobs": {"token_logprobs": []}})
            for name, value in (*delta.items(), *(delta.get("delta") or {}).items()):
                if name in _GROWING and value is not None:
                    choice.setdefault(name, []).extend(value)
                elif value is not None and name != "logprobs":
                    choice[name] = value
            logprobs = delta.get("logprobs") or {}
            own = [member(entry, "logprob") for entry in logprobs.get("content") or ()]
            choice["logprobs"]["token_logprobs"] += own or logprobs.get("token_logprobs") or ()

    def _end_chunks(self) -> Iterator[Any]:
        reply = self._reply | {"choices": [self._choices[index] for index in sorted(self._choices)]}
        was_open, self._reply, self._choices, self._ids = bool(self._reply), {}, {}, {}
        if not was_open:
            return
        owners = [reply, reply["sglext"], *reply["choices"]]
        reasons = {str(choice.get("finish_reason")) for choice in reply["choices"]}
        if first_of(*(member(owner, FIELD) for owner in owners)) is None and reasons != {"abort"}:
            yield InputError(CUT_SHORT if "None" in reasons else NO_ROUTING)
        elif not reasons:
            yield InputError("these are only the last events of a stream: give all of them, in order")
        else:
            yield reply


def _is_unfinished(owner: Any) -> bool:
    return isinstance(owner, dict) and owner.get("finish_reason", "") is None and owner.get(FIELD) is None


def _id_of(chunk: dict[str, Any]) -> Any:
    return first_of(chunk.get("id"), chunk.get("request_id"))


def _updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A field that came once, such as the prompt's ids, stays."""
    return old | {name: value for name, value in new.items() if name not in old or value not in (None, [])}


def _continued(old: dict[str, Any], new: dict[str, Any], name: str, total: int) -> dict[str, Any]:
    """A list with an entry for each generated token. An event holds its end: all of it, or only what is new."""
    if (tail := new.get(name)) is None:
        return {}
    values = old.get(name) or []
    values[max(total - len(tail), 0) :] = tail
    return {name: values}
