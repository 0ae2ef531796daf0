"""The part in vLLM's front end: it names each request, and tells the engine what the caller was given."""

import asyncio
import json
import uuid
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sized
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from vllm.distributed import get_tp_group
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequestType

from routelake.capture.engines.serving.branches import Branches, Turn
from routelake.capture.engines.serving.guard import Guard
from routelake.capture.engines.serving.key_header import note_key
from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.serving.tags import Tags, check_start
from routelake.capture.engines.vllm import internals
from routelake.capture.engines.vllm.messages import CONTROL, DELIVER, ROUTE, START, TAGS, Delivery
from routelake.models.patches import wrap


def read_tags(given: Any, format_version: int, prompt: Sized | None = None) -> Tags:
    """From an object, or from its JSON text, which is all that `vllm_xargs` can carry."""
    try:
        tags = Tags.read(json.loads(given) if isinstance(given, str) else given)
        tags.check_for(format_version)
        if prompt is not None:
            check_start(tags.start, len(prompt))
    except ValueError as error:
        raise VLLMValidationError(f"routelake: {error}", parameter=TAGS) from None
    return tags


@dataclass(slots=True)
class _Watched:
    """Kept on vLLM's own state of a request, so that it ends with it."""

    tags: Tags  # with its key for an id
    keys: dict[int, str]  # of all samples of its prompt
    turn: Turn | None
    engine: Any = None  # under data parallelism


class FrontEnd:
    def __init__(self, engine: Any, options: Options, format_version: int, *, offline: bool) -> None:
        self.guard = Guard()
        self._client = weakref.proxy(engine.engine_core)  # vLLM stops the engine when the client is collected
        self._only_tagged, self._format_version = options.only_tagged, format_version
        self._branches = Branches() if options.branch else None
        # `LLM` numbers its requests from 0 in every process.
        self._prefix = f"{uuid.uuid4().hex[:12]}-" if offline else ""
        if engine.vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
            self._prefix = get_tp_group().broadcast_object(self._prefix)  # each rank has a front end, and one stores
        self._has_logprobs = engine.vllm_config.model_config.logprobs_mode.endswith("logprobs")
        self._states = engine.output_processor.request_states
        self._ended: dict[Any, str] = {}  # vLLM's state of a request, and its finish reason
        processor = engine.output_processor
        wrap(processor, "add_request", self._add_request)
        wrap(processor, "_finish_request", self._finish)
        wrap(processor, "_update_stats_from_finished", self._give_reason)
        wrap(processor, "process_outputs", self._process_outputs)
        wrap(processor, "abort_requests", self._abort_requests)
        if hasattr(self._client, "get_core_engine_for_request"):
            wrap(engine.engine_core, "get_core_engine_for_request", self._choose_engine)

    def control(self, action: str, value: Any) -> list[dict[str, Any]]:
        """Each worker's answer."""
        if hasattr(self._client, "call_utility"):
            return list(self._client.call_utility(CONTROL, action, value))
        return list(getattr(self._client.engine_core, CONTROL)(action, value))

    async def acontrol(self, action: str, value: Any) -> list[dict[str, Any]]:
        client = self._client
        calls = (client._call_utility_async(CONTROL, action, value, engine=engine) for engine in client.core_engines)
        return [answer for answers in await asyncio.gather(*calls) for answer in answers]

    def _add_request(self, original: Callable[..., None], request: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(request.sampling_params.extra_args or {})
        prompt = request.prompt_token_ids if self._branches is None else None  # or they choose the start
        # An error here is the caller's, so it is raised.
        tags = None if given.get(TAGS) is None else read_tags(given[TAGS], self._format_version, prompt)
        key = None
        original(request, *args, **kwargs)
        with self.guard("taking a request"):
            if request.resumable:
                raise NotImplementedError("a request whose input is streamed is not recorded")
            if tags is not None or not self._only_tagged:
                state = self._states[request.request_id]
                state.routelake = self._watch(request, state, tags or Tags(), given.get(ROUTE))
                request.sampling_params = params = copy(request.sampling_params)  # a prompt's samples share theirs
                params.extra_args = given | {START: state.routelake.tags.start}
                key = state.routelake.tags.request_id
        note_key(key)

    def _watch(self, request: Any, state: Any, tags: Tags, route: Any) -> _Watched:
        """The key follows the id and the choice's index in the reply, which some routes hide from the engine."""
        num_samples = 1 if state.parent_req is None else state.parent_req.n
        reply_id, choice, several = state.external_req_id, state.request_index, num_samples > 1
        if route is not None:
            separator, several_prompts = route
            reply_id, _, number = reply_id.rpartition(separator)
            choice += int(number) * num_samples
            several = several or several_prompts or choice > 0
        named, turn = tags.named(self._prefix + reply_id, choice if several else None), None
        if self._branches is not None and state.prompt_token_ids:
            named = replace(named, start=min(named.start, len(state.prompt_token_ids) - 1))  # too late to refuse it
            media = [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
            turn = self._branches.begin(named, state.prompt_token_ids, self._prefix + state.request_id, media)
            named = turn.tags
        keys = vars(state.parent_req or state).setdefault("routelake_keys", {})
        keys[state.request_index] = named.request_id
        return _Watched(named, keys, turn)

    def _choose_engine(self, original: Callable[..., Any], request: Any) -> Any:
        engine = original(request)
        if watched := getattr(self._states.get(request.request_id), "routelake", None):
            watched.engine = engine
        return engine

    def _finish(self, original: Callable[..., None], state: Any) -> None:
        self._ended[state] = "error"  # any other ending gives its reason next
        original(state)

    def _give_reason(self, original: Callable[..., None], state: Any, reason: Any, *args: Any) -> None:
        self._ended[state] = str(reason)
        original(state, reason, *args)

    def _process_outputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processed = original(*args, **kwargs)
        if self._ended:
            with self.guard("delivering requests"):
                self._show_keys(processed.request_outputs, self._deliver())
        return processed

    def _abort_requests(self, original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        states = dict(self._states)
        aborted = original(*args, **kwargs)
        with self.guard("delivering requests"):
            self._ended |= {states[handle]: "abort" for handle in aborted}
            self._deliver()
        return aborted

    def _deliver(self) -> dict[str, _Watched]:
        """It is on the socket before the caller has the reply, so a flush that follows the reply includes it."""
        ended, self._ended = self._ended, {}
        by_engine, delivered = defaultdict(list), {}
        for state, reason in ended.items():
            if watched := vars(state).pop("routelake", None):
                delivered[state.external_req_id] = watched
                if self._branches is not None and watched.turn is not None:
                    self._branches.end(watched.turn, state.detokenizer.output_token_ids)
                by_engine[watched.engine].append(self._delivery(state, watched, reason))
        for engine, deliveries in by_engine.items():
            self._send(engine, deliveries)
        return delivered

    def _delivery(self, state: Any, watched: _Watched, reason: str) -> Delivery:
        count = state.detokenizer.num_output_tokens()
        logprobs = internals.sampled_logprobs(state) if self._has_logprobs else None
        return Delivery(
            state.request_id,
            watched.keys[state.request_index],
            count,
            watched.tags.request_fields() | {"finish_reason": reason},
            array("f", logprobs[:count]).tobytes() if logprobs else None,
        )

    def _send(self, engine: Any, deliveries: list[Delivery]) -> None:
        client = self._client
        if not hasattr(client, "utility_results"):  # the engine is in this process
            getattr(client.engine_core, DELIVER)(deliveries)
            return
        call_id = uuid.uuid4().int >> 64
        client.utility_results[call_id] = Future()  # nobody waits for it
        message = getattr(client, "client_index", 0), call_id, DELIVER, (deliveries,)
        client._send_input(EngineCoreRequestType.UTILITY, message, *([] if engine is None else [engine]))

    def _show_keys(self, outputs: list[Any], delivered: dict[str, _Watched]) -> None:
        for output in outputs:
            if watched := delivered.get(output.request_id):
                for sample in output.outputs:
                    sample.routelake_key = watched.keys[sample.index]
