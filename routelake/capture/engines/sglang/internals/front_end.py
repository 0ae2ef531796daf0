"""Hooks in the process that takes requests: the HTTP server, or the program that holds an Engine."""

import logging
import sys
import types
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import zmq
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.constants import is_health_check_request
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.environ import envs
from sglang.srt.managers import io_struct, tokenizer_manager
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel
from sglang.srt.utils.common import TypeBasedDispatcher
from starlette.exceptions import HTTPException

from routelake.capture.engines.serving.branches import Branches
from routelake.capture.engines.serving.key_header import KeyHeader, note_key
from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.serving.tags import Tags, check_start
from routelake.capture.engines.sglang import keys, start
from routelake.capture.engines.sglang.control import Controller
from routelake.capture.engines.sglang.internals.common import Answer, Command, Hook, around, shape_of
from routelake.capture.engines.sglang.routes import control_routes
from routelake.errors import InputError

_WARM_UP_HEADER = "x-routelake-warm-up"


@dataclass
class Front:
    options: Options
    controller: Controller
    format_version: int
    branches: Branches | None
    warming_up: bool = False


@around("server_args.ServerArgs.check_server_args")
def _check_launch(original: Hook, server_args: Any) -> None:
    """Before any process starts or any weight is loaded."""
    with start.refusing():
        options, view = start.read_options(), resolving_view(server_args)
        if options is not None:
            start.check_settings(
                lambda name: getattr(envs, name).get() if name.isupper() else getattr(view, name), options.branch
            )
            options.open_run(shape_of(model_config_of(server_args)), view.model_path)
    original(server_args)


@around("managers.tokenizer_manager.TokenizerManager.init_request_dispatcher")
def _start_front(original: Hook, manager: Any) -> None:
    original(manager)
    if (options := start.read_options()) is None:
        return

    def send(ticket: str, action: str, value: int | None) -> None:
        manager.auto_create_handle_loop()
        manager._dispatch_to_scheduler(Command(ticket=ticket, action=action, value=value))

    controller = Controller(send, context.get_parallel().num_dp_ranks)
    run = options.open_run(shape_of(manager.model_config), manager.model_path)
    manager.routelake = Front(options, controller, run.format_version, Branches() if options.branch else None)
    manager._result_dispatcher += TypeBasedDispatcher(
        [(Answer, lambda answer: controller.receive(answer.ticket, answer.rank, answer.stats, answer.error))]
    )
    if (server := sys.modules.get("sglang.srt.entrypoints.http_server")) is not None:
        _extend_server(server, manager.routelake)


def _extend_server(server: Any, front: Front) -> None:
    parse, warm_up, client = server.ORJSONRequest.json, server.execute_warmups, server.requests

    async def parse_without_tags(request: Any) -> Any:
        body = await parse(request)
        try:
            request.scope.setdefault(keys.FIELD, keys.take_from_body(body))
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        return body

    async def warm_up_unrecorded(*arguments: Any) -> None:
        front.warming_up = True
        await warm_up(*arguments)
        front.warming_up = False

    def post_to_itself(url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
        return client.post(url, headers={**(headers or {}), _WARM_UP_HEADER: "1"}, **options)

    server.ORJSONRequest.json, server.execute_warmups = parse_without_tags, warm_up_unrecorded
    server.requests = types.SimpleNamespace(**vars(client) | {"post": post_to_itself})
    routes = control_routes(front.controller)
    server.app.router.routes[:0] = routes
    if front.branches is not None:  # the app's own middleware may be fixed by now
        server.app.router.middleware_stack = KeyHeader(server.app.router.middleware_stack)
    AUTH_LEVELS.update({route.path: AuthLevel.ADMIN_OPTIONAL for route in routes})


@around("managers.tokenizer_manager.TokenizerManager._init_req_state")
def _name_requests(original: Hook, manager: Any, call: Any, request: Any = None) -> None:
    """SGLang comes here with each call, and with n above 1 again with a copy of a prompt for each of its requests."""
    if not hasattr(manager, "routelake") or not isinstance(call, io_struct.GenerateReqInput):
        named = []
    elif hasattr(call, "routelake_next_key"):
        named = [(call, call.routelake_next_key)]
    else:
        named = _keys(manager, call, request)
    original(manager, call, request)
    for prompt, next_key in named:
        manager.rid_to_state[prompt.rid].routelake = next_key(prompt.rid)


def _keys(manager: Any, call: Any, request: Any) -> list[tuple[Any, Callable[[str], str]]]:
    front, scope = manager.routelake, getattr(request, "scope", {})
    prompts = [call] if call.is_single else [call[index] for index in range(call.batch_size)]
    warm_up = front.warming_up or _WARM_UP_HEADER in getattr(request, "headers", ())
    every: list[Tags | None] = []
    for prompt in prompts:
        params = prompt.sampling_params
        if tags := keys.tags_in(params):
            custom = params["custom_params"] | {keys.FIELD: keys.as_text(tags)}
            prompt.sampling_params = params | {"custom_params": custom}
        tags = tags or scope.get(keys.FIELD)
        if tags:
            tags.check_for(front.format_version)
        unrecordable = prompt.input_embeds is not None or (params.get("beam_width") or 1) > 1
        if tags and unrecordable:
            raise InputError("routelake cannot record beam search or input_embeds")
        if context.get_disagg().disaggregation_mode == "prefill" and not (tags and tags.request_id):
            every.append(None)  # only a given id joins it to the decode server's part, and a recomputation has none
            continue
        ignored = front.options.only_tagged or warm_up or prompt.bootstrap_host == FAKE_BOOTSTRAP_HOST
        every.append(tags or (None if ignored or unrecordable or is_health_check_request(prompt.rid) else Tags()))
    names = keys.Keys(every, call.parallel_sample_num, one_reply="/v1/" in scope.get("path", ""))
    named = [(prompt, partial(names.next, index)) for index, prompt in enumerate(prompts)]
    if call.parallel_sample_num == 1:
        return list(named)
    for prompt, next_key in named:
        prompt.routelake_next_key = next_key
    return []


@around("managers.tokenizer_manager.TokenizerManager._dispatch_to_scheduler")
def _attach_tags(original: Hook, manager: Any, message: Any) -> Any:
    for request in io_struct.tokenized_requests(message):
        if text := getattr(state := manager.rid_to_state.get(request.rid), "routelake", None):
            if request.session_params is None:
                if manager.routelake.branches is not None:
                    text = _begin_turn(manager.routelake.branches, state, request, text)
                check_start(keys.start_in(text), len(request.input_ids or ()))
            request.sampling_params = params = copy(request.sampling_params)
            params.custom_params = {**(params.custom_params or {}), keys.FIELD: text}
    return original(manager, message)


def _begin_turn(branches: Branches, state: Any, request: Any, text: str) -> str:
    tags = keys.read_tags(text)
    if tags is None:
        note_key(None)
        return text
    if not hasattr(state, "routelake_turn"):  # SGLang may send a request again
        items = request.mm_inputs.mm_items if request.mm_inputs is not None else ()
        media = [(item.offsets[0][0] if item.offsets else 0, item.hash) for item in items]
        state.routelake_turn = branches.begin(tags, request.input_ids, f"{request.rid} {uuid.uuid4()}", media)
        note_key(state.routelake_turn.tags.request_id)
    return keys.as_text(state.routelake_turn.tags)


@around("managers.tokenizer_manager.TokenizerManager._stream_one_response")
def _show_key(original: Hook, manager: Any, obj: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    replies = original(manager, obj, state, *args, **kwargs)
    branches = getattr(getattr(manager, "routelake", None), "branches", None)
    return replies if branches is None else _with_key(branches, state, replies)


async def _with_key(branches: Branches, state: Any, replies: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """A turn that its caller gave up stays running, since nobody knows how far the engine took it."""
    async with aclosing(replies):
        try:
            async for reply in replies:
                if turn := getattr(state, "routelake_turn", None):
                    reply["meta_info"]["routelake_key"] = turn.tags.request_id
                    if not state.output_ids and (reply["meta_info"].get("finish_reason") or {}).get("status_code"):
                        branches.withdraw(turn)
                    elif state.finished:
                        branches.end(turn, state.output_ids)
                yield reply
        except Exception:  # which is how a refusal comes when the reply is not streamed
            if state.finished and not state.output_ids and (turn := getattr(state, "routelake_turn", None)):
                branches.withdraw(turn)
            raise


@around("entrypoints.engine.Engine.shutdown")
def _stop_in_order(original: Hook, engine: Any) -> None:
    """An Engine kills its schedulers at once. Let them stop as a server's do, which commits what has finished."""
    manager = getattr(engine, "tokenizer_manager", None)
    front = getattr(manager, "routelake", None)
    if manager and front and not front.controller.closed and not engine._attached:
        front.controller.closed = True
        try:
            if manager._subprocess_watchdog is not None:
                manager._subprocess_watchdog.stop()
            socket = zmq.Socket.shadow(manager.send_to_scheduler.underlying)  # needs no event loop
            io_struct.sock_send(socket, io_struct.ShutdownReq(), zmq.DONTWAIT)
            tokenizer_manager.wait_for_schedulers_to_exit()
        except Exception as error:
            logging.getLogger("routelake.capture").error("routelake could not stop SGLang in order: %r", error)
    original(engine)
