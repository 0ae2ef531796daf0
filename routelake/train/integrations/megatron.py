"""Feeding megatron-core's `RouterReplay`. Nothing here imports Megatron.

Megatron holds hidden states as [S, B, hidden], so a router's T tokens go position by position, not row by row.
Letters: B rows, S positions, L layers, K top-k.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import nn

from routelake.errors import InputError
from routelake.models.patches import wrapped
from routelake.train.data.batch import Batch, check_batch
from routelake.train.data.collation import check_rank
from routelake.train.integrations.layouts import gap_error
from routelake.train.torch_internals import checkpoint_signs, in_backward, never_compiled

_NOT_REPLAYED = ("is_mtp_layer", "is_hash_layer")


def to_megatron(
    batch: Batch, *, sequence_parallel: tuple[int, int] = (0, 1), fill_gaps: bool = False
) -> list[torch.Tensor]:
    """For `RouterReplay.set_replay_data`: int64 [T, K] for each of the batch's layers, on the batch's device.

    `sequence_parallel` is the tensor-parallel (rank, size) where sequence parallelism is on.
    """
    if check_batch(batch).gaps and not fill_gaps:
        raise gap_error(*next(iter(batch.gaps.items())), "RouterReplay.set_replay_data")
    return [ids.long().contiguous() for ids in _local(batch.experts, sequence_parallel).unbind(1)]


@contextmanager
def replay_megatron(
    model: nn.Module | Iterable[nn.Module], batch: Batch, *, sequence_parallel: tuple[int, int] = (0, 1)
) -> Iterator[None]:
    """Put it around one micro-batch's forward pass of a Megatron model chunk.

    It gives each router its own layer, routes positions that are not valid natively, queues the ids only for the
    routers that will be recomputed, and raises unless every router took them.
    """
    routers = _routers(model, check_batch(batch))
    device = routers[0].weight.device
    experts, valid = (_local(each, sequence_parallel).to(device) for each in (batch.experts, batch.valid))
    wants_gradients = torch.is_grad_enabled()
    idle = {router.layer_number - 1 for router in routers}

    @never_compiled
    def choose(router: Any, choose_by_action: Callable[..., Any], scores: torch.Tensor, *args: Any, **kw: Any) -> Any:
        feed, layer = router.router_replay, router.layer_number - 1
        if in_backward():
            return choose_by_action(scores, *args, **kw)
        if len(scores) != len(experts):
            raise InputError(
                f"layer {layer} routes {len(scores)} tokens, but the batch has routing for {len(experts)}: "
                "check its padding, context_parallel and sequence_parallel"
            )
        actions = sys.modules[type(feed).__module__].RouterReplayAction
        feed.clear_router_replay_action()
        _, native = choose_by_action(scores.detach(), *args, **kw)
        recorded = experts[:, batch.layers.index(layer)].to(scores.device)
        feed.set_target_indices(torch.where(valid[:, None].to(scores.device), recorded, native))
        feed.set_router_replay_action(actions.REPLAY_FORWARD)
        chosen = choose_by_action(scores, *args, **kw)
        # Ids that stay queued for a recomputation that never comes would be taken by a later micro-batch's.
        recomputed = wants_gradients and any(checkpoint_signs())
        feed.replay_backward_list = _Queue(feed, feed.replay_backward_list[: None if recomputed else -1])
        feed.set_router_replay_action(actions.REPLAY_BACKWARD if feed.replay_backward_list else None)
        idle.discard(layer)
        return chosen

    with ExitStack() as stack:
        for router in routers:
            stack.enter_context(
                wrapped(
                    router.router_replay, "get_replay_topk", partial(choose, router), role="replay", traceable=False
                )
            )
        yield
    if idle:
        raise InputError(f"layer {min(idle)} did not take its routing: its router never asked RouterReplay")


class _Queue(list[torch.Tensor]):
    """The ids that wait for recomputation. Once the last are taken, their router routes natively again."""

    def __init__(self, feed: Any, waiting: list[torch.Tensor]) -> None:
        super().__init__(waiting)
        self._feed = feed

    def pop(self, index: SupportsIndex = -1) -> torch.Tensor:
        if len(self) == 1:
            self._feed.clear_router_replay_action()
        return super().pop(index)


def _local(values: torch.Tensor, sequence_parallel: tuple[int, int]) -> torch.Tensor:
    """From [B, S, ...] to this rank's [T, ...]."""
    rank, size = check_rank("sequence_parallel", sequence_parallel)
    if values.shape[1] % size:
        raise InputError(f"{values.shape[1]} positions do not divide among {size} ranks: set pad_to_multiple_of")
    return values.chunk(size, 1)[rank].transpose(0, 1).flatten(0, 1)


def _routers(model: nn.Module | Iterable[nn.Module], batch: Batch) -> list[Any]:
    chunks = [model] if isinstance(model, nn.Module) else list(model)
    modules: list[Any] = [module for chunk in chunks for module in chunk.modules()]
    # A draft layer has no recorded routing, and a hash layer makes no choice.
    modules = [each for each in modules if not any(getattr(each, kind, False) for kind in _NOT_REPLAYED)]
    routers = [each for each in modules if hasattr(each, "router_replay")]
    if not routers or any(router.router_replay is None for router in routers):
        raise InputError("this model has no routers that replay: build it with moe_enable_routing_replay=True")
    shape = batch.shape
    for router in routers:
        config = router.config
        if config.moe_router_fusion:
            raise InputError("Megatron's fused router skips replay: set moe_router_fusion=False")
        if (config.num_moe_experts, config.moe_router_topk) != (shape.num_experts, shape.top_k):
            raise InputError(
                f"the model has {config.num_moe_experts} experts, top-{config.moe_router_topk}, "
                f"but the routing was recorded for {shape}"
            )
        if router.layer_number is None:
            raise InputError("a router does not know its layer: call its set_layer_number")
        if router.layer_number - 1 not in batch.layers:
            raise InputError(
                f"the batch has no routing for the model's layer {router.layer_number - 1}: it has {list(batch.layers)}"
            )
    return routers
