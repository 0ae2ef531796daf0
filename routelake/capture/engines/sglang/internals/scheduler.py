"""Hooks in a scheduler, which is also the process that runs the model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt import runtime_context as context
from sglang.srt.constants import is_health_check_request
from sglang.srt.layers.dp_attention import dp_slot_in, is_dp_attention_enabled
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from sglang.srt.utils.common import TypeBasedDispatcher

from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.serving.recording import Recording
from routelake.capture.engines.sglang import keys, start
from routelake.capture.engines.sglang.commands import Commands, publish_metrics
from routelake.capture.engines.sglang.internals.common import HOOKS, Answer, Command, Hook, around, shape_of
from routelake.capture.engines.sglang.mirror import SILENT, CacheMirror
from routelake.capture.request import Request
from routelake.engine_log import log_through
from routelake.errors import InputError

_CLOSE_SECONDS = 10  # of the 15 that SGLang gives a scheduler to stop


@dataclass
class Rank:
    """The one rank of a replica that stores: the one that sends its replies."""

    options: Options
    runner: Any
    mirror: CacheMirror
    commands: Commands
    ran_decode_graph: bool = False


_rank: Rank | None = None
_replies_carry_routing = True


@around("managers.scheduler.Scheduler.__init__")
def _start_scheduler(original: Hook, scheduler: Any, *arguments: Any, **keywords: Any) -> None:
    global _rank, _replies_carry_routing
    options = start.read_options()
    assert options is not None  # this process has only just loaded the plugin
    # Some models choose kernels that report their routing only under this flag.
    _replies_carry_routing = context.get_exec().features.enable_return_routed_experts
    context.get_context().override("routelake", enable_return_routed_experts=True)
    original(scheduler, *arguments, **keywords)
    scheduler._request_dispatcher += TypeBasedDispatcher([(Command, partial(_take_command, scheduler))])
    if context.is_scheduler_io_rank():
        with start.refusing():
            _rank = _start_rank(options, scheduler)


@around("state_capturer.base.BaseTopkCapturer.__init__")
def _make_capturer(original: Hook, capturer: Any, **options: Any) -> None:
    """We read the buffer of SGLang's capturer. Its copy of every row on the host is only for its own replies."""
    ours = options["name"] == "routed_experts"
    original(capturer, **options | ({"allocate_host_cache": False} if ours and not _replies_carry_routing else {}))
    if ours and capturer.device_cache is not None:
        layers = list(shape_of(context.process_model_config()).moe_layers)
        capturer.device_cache.buffer[:, layers] = SILENT
    if ours and not _replies_carry_routing:
        capturer.on_forward_end = lambda **_: None


def _start_rank(options: Options, scheduler: Any) -> Rank:
    runner, host_cache = scheduler.tp_worker.model_runner, getattr(scheduler.tree_cache, "cache_controller", None)
    if scheduler.is_hybrid_swa and scheduler.full_tokens_per_layer == 0:
        raise InputError("a model with only sliding-window layers cannot be recorded: it reuses its KV slots")
    for module in runner.model.modules():
        bypassed = isinstance(module, TopK) and module.topk_config.output_format == TopKOutputFormat.BYPASSED
        if bypassed and runner.device != "cpu":
            raise InputError("this --moe-runner-backend routes without reporting: choose another, such as triton")
    log_through(logging.getLogger("sglang"))
    logging.getLogger("routelake").setLevel(min(logging.root.level, logging.WARNING))  # an Engine logs only errors
    shape, block_tables = shape_of(runner.model_config), scheduler.req_to_token_pool.req_to_token
    num_slots = runner.runner_ids.capture_token_capacity(runner.max_token_pool_size)
    recording = Recording(
        options,
        shape,
        model=runner.model_config.model_path,
        engine="sglang",
        stores=True,
        num_blocks=num_slots + len(block_tables),
        page_size=1,
        device=block_tables.device,
        num_host_blocks=0 if host_cache is None else host_cache.mem_pool_host.size,
    )
    ids = get_global_experts_capturer().device_cache.buffer
    stream = partial(scheduler.device_module.stream, scheduler.forward_stream)
    mirror = CacheMirror(recording, shape, ids, block_tables, num_slots, stream)
    mirror.warm_up()
    if context.get_observability().enable_metrics:
        publish_metrics(recording, _dp_rank())
    return Rank(options, runner, mirror, Commands(mirror))


def _dp_rank() -> int:
    parallel = context.get_parallel()
    return int(parallel.attn_dp_rank if is_dp_attention_enabled() else parallel.dp_rank or 0)


def _take_command(scheduler: Any, command: Any) -> None:
    def answer(stats: dict[str, float], error: str | None) -> None:
        scheduler.send_control_output(Answer(ticket=command.ticket, rank=_dp_rank(), stats=stats, error=error), command)

    if _rank is not None:
        _rank.mirror.follow_version(context.get_serving().weight_version)
        _rank.commands.take(command.action, command.value, answer)


def before(target: str, doing: str) -> Callable[[Hook], Hook]:
    """On the storing rank, call the function with the rank and the target's arguments first. It cannot raise."""

    def register(function: Hook) -> Hook:
        def hook(original: Hook, *arguments: Any, **keywords: Any) -> Any:
            if _rank is not None:
                with _rank.mirror.guard(doing):
                    function(_rank, *arguments, **keywords)
            return original(*arguments, **keywords)

        HOOKS[target] = hook
        return function

    return register


@before("managers.scheduler.Scheduler.process_input_requests", "catching up")
def _every_iteration(rank: Rank, *_: Any) -> None:
    rank.mirror.catch_up()
    rank.commands.poll()


@around("model_executor.model_runner.ModelRunner.forward")
def _step(original: Hook, runner: Any, forward_batch: Any, *arguments: Any, **keywords: Any) -> Any:
    if _rank is None or runner is not _rank.runner:  # or a draft model's
        return original(runner, forward_batch, *arguments, **keywords)
    mirror, batch, tokens = _rank.mirror, forward_batch, None
    with mirror.guard("beginning a step"):
        mirror.follow_version(context.get_serving().weight_version)
        mirror.before_step()
        if not batch.forward_mode.is_idle():  # the forward pass may pad these, and it clamps media's ids in place
            token_ids = batch.input_ids
            for stand_in, token_id in _media_tokens(batch.mm_inputs if batch.forward_mode.is_extend() else ()).items():
                token_ids = token_ids.masked_fill(token_ids == stand_in, token_id)
            tokens = (batch.out_cache_loc, token_ids, batch.positions)
    _rank.ran_decode_graph = True
    output = original(runner, batch, *arguments, **keywords)
    if tokens is not None:
        with mirror.guard("recording a step"):
            mirror.after_step(*tokens, *_rows_in_buffer(runner, batch, _rank.ran_decode_graph))
    return output


@before("model_executor.model_runner.ModelRunner._prepare_eager_forward_batch", "beginning a step")
def _no_decode_graph(rank: Rank, *_: Any) -> None:
    rank.ran_decode_graph = False


def _rows_in_buffer(runner: Any, batch: Any, ran_decode_graph: bool) -> tuple[int, int | None]:
    """Where this rank's tokens begin, and after a decode graph how many rows were written at most."""
    gathered = is_dp_attention_enabled() and not is_moe_input_scattered_across_dp_ranks()
    counts = batch.global_num_tokens_cpu if gathered else [0]
    if ran_decode_graph:  # which pads every rank's tokens to its own size; any other pass has padded `counts`
        padded = runner.decode_cuda_graph_runner.bs * runner.decode_cuda_graph_runner.captured_req_width
        return dp_slot_in(counts) * padded, len(counts) * padded
    return sum(counts[: dp_slot_in(counts)]), None


def _media_tokens(media: Any) -> dict[int, int]:
    """SGLang puts a few hashes of an image, a video or a sound, in turn, in place of the tokens that stand for it."""
    tokens: dict[int, int | None] = {}
    for each in filter(None, media or ()):
        by_kind = {"IMAGE": each.im_token_id, "VIDEO": each.video_token_id, "AUDIO": each.audio_token_id}
        tokens |= {pad: by_kind[item.modality.name] for item in each.mm_items for pad in item.padding_values()}
    return {stand_in: token_id for stand_in, token_id in tokens.items() if token_id is not None}


@before("speculative.spec_utils.move_accept_tokens_to_target_kvcache", "following accepted drafts")
def _accept(rank: Rank, batch: Any, accept_index: torch.Tensor, num_correct_drafts: torch.Tensor, *_: Any) -> None:
    rank.mirror.accept_drafts(accept_index, num_correct_drafts)


@before("mem_cache.common.checkpoint_kv_cache", "caching a prompt")
def _cache_prompt(rank: Rank, req: Any, tree_cache: Any) -> None:
    if req.output_ids:
        rank.mirror.spare(req.kv.req_pool_idx, req.extend_end - 1)


@around("managers.scheduler.Scheduler.flush_cache")
def _flush_cache(original: Hook, *arguments: Any, **keywords: Any) -> Any:
    if (flushed := original(*arguments, **keywords)) and _rank is not None:
        _rank.mirror.cache_emptied()
    return flushed


@before("managers.scheduler_components.request_retirer.RequestRetirer.release", "ending a request")
def _end(rank: Rank, retirer: Any, req: Any, **_: Any) -> None:
    if not getattr(req, "routelake_ended", False):
        reason = req.finished_reason or req.to_finish
        _hand_over(rank, req, req.output_ids_through_stop, reason.to_json() if reason else {"type": "abort"})


@before("managers.scheduler_components.request_retirer.RequestRetirer.abort", "aborting a request")
@before("managers.scheduler_components.request_retirer.RequestRetirer.abort_retracted", "aborting a request")
def _abort(rank: Rank, retirer: Any, req: Any, reason: Any = None, finished_reason: Any = None, **_: Any) -> None:
    """Outside a step, SGLang sends no more tokens. A caller who asked for its routing then gets none at all."""
    num_sent = 0 if req.return_routed_experts and not req.stream else req.send_token_offset
    given = finished_reason or (reason.to_json() if reason else {})
    _hand_over(rank, req, req.output_ids[:num_sent], {**given, "type": "abort"})


@before("managers.scheduler_components.request_retirer.RequestRetirer.retract", "retracting a request")
def _retract(rank: Rank, retirer: Any, req: Any, **_: Any) -> None:
    _hand_over(rank, req, req.output_ids, None)


def _hand_over(rank: Rank, req: Any, output: Any, reason: dict[str, Any] | None) -> None:
    """A request without a reason is only retracted."""
    req.routelake_ended = reason is not None
    row, role = req.kv.req_pool_idx if req.kv.holds_kv else None, context.get_disagg().disaggregation_mode
    tags = keys.tags_at_scheduler(req.sampling_params.custom_params, rank.options.only_tagged)
    num_prompt = len(req.origin_input_ids)
    refused = not output and reason and reason.get("status_code")  # its id stays free for a retry
    if tags is None or refused or is_health_check_request(req.rid):
        rank.mirror.end(None, row)
        if refused and req.retraction_count:  # the recorder may hold rows of it
            rank.mirror.in_turn(rank.mirror.recorder._discard, [Request(req.rid, (), ())])
        return
    token_ids = np.concatenate([np.asarray(req.origin_input_ids, np.int64), np.asarray(output, np.int64)])
    for stand_in, token_id in _media_tokens([req.multimodal_inputs]).items():
        token_ids[token_ids == stand_in] = token_id
    logprobs = (req.logprob.output_token_logprobs_val or [])[: len(output)] if req.return_logprob else []
    request = Request(
        tags.key(req.rid),
        token_ids,
        (),
        computed_tokens=0 if row is None else min(req.kv.kv_committed_len, len(token_ids) - 1),
        prompt_tokens=num_prompt,
        cached_tokens=min(req.cached_tokens, num_prompt),
        logprobs=logprobs if output and len(logprobs) == len(output) else None,
        finish_reason=reason["type"] if reason else None,
        handle=req.rid,
        **tags.request_fields(),
    )
    if role == "prefill" and req.bootstrap_host is not None:  # a decode server has the rest
        request = replace(request, final=False, finish_reason=None)
    rank.mirror.end(request, row, retracted=reason is None, num_foreign=num_prompt if role == "decode" else 0)


@before("managers.cache_controller.HiCacheController.start_writing", "copying to the host cache")
def _swap_out(rank: Rank, controller: Any) -> None:
    for operation in controller.write_queue:
        rank.mirror.swap_out(operation.device_indices, operation.host_indices)


@before("managers.cache_controller.HiCacheController.start_loading", "copying from the host cache")
def _swap_in(rank: Rank, controller: Any) -> None:
    for operation in controller.load_queue:
        rank.mirror.swap_in(operation.host_indices, operation.device_indices)


@before("managers.cache_controller.HiCacheController._page_transfer", "following a prefetch")
def _prefetch(rank: Rank, controller: Any, operation: Any) -> None:
    if operation.host_indices is not None:
        rank.mirror.refill(operation.host_indices)


@before("managers.scheduler.Scheduler.release_host_resources", "stopping")
def _stop(rank: Rank, scheduler: Any) -> None:
    rank.mirror.catch_up(wait=True)
    rank.mirror.recording.close(_CLOSE_SECONDS)
