"""Seeing which experts a transformers model's layers choose.

Letters: T tokens, K top-k.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from routelake.models.layers import Branch, MoeLayer
from routelake.models.patches import Wrapper, wrapped, wrapped_all

TOP_K = (torch.topk, torch.Tensor.topk)

Route = Callable[[int, Any], None]


@contextmanager
def tapped(layers: Iterable[MoeLayer], route: Route) -> Iterator[None]:
    """Call `route(layer number, ids [T, K])` whenever a layer has chosen.

    This replaces methods and adds no hook, because torch.compile does not guard on hooks: code compiled before
    the recording would never report, and code compiled during it would go on reporting.
    """
    with ExitStack() as stack:
        for layer in layers:
            for tap in _taps(layer, route):
                stack.enter_context(tap)
        yield


def top_k_call(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The arguments of a call to `topk`, by name."""
    call = dict(zip(("input", "k", "dim", "largest", "sorted"), args, strict=False))
    call.update(kwargs or {})
    return call


class LastTopK(TorchFunctionMode):
    """Keeps the indices of the last `topk` of K."""

    def __init__(self, top_k: int) -> None:
        super().__init__()
        self._top_k = top_k
        self.ids: torch.Tensor | None = None
        self.best_first = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in TOP_K and (call := top_k_call(args, kwargs))["k"] == self._top_k:
            self.ids, self.best_first = result[1], call.get("sorted", True) and call.get("largest", True)
        return result


def _taps(layer: MoeLayer, route: Route) -> Iterator[wrapped_all]:
    parts: dict[bool, torch.Tensor] = {}

    def join(forward: Wrapper, hidden: torch.Tensor, moe_mm_token_type_ids: Any = None) -> Any:
        parts.clear()
        output = forward(hidden, moe_mm_token_type_ids)
        ids = parts[False]
        if True in parts:
            is_image = moe_mm_token_type_ids.flatten().bool()
            ids = ids.new_empty(len(is_image), layer.top_k)
            ids[~is_image], ids[is_image] = parts[False], parts[True]
        route(layer.number, ids)
        return output

    split = len(layer.branches) > 1
    if split:
        yield wrapped(layer.block, "forward", join)
    for branch in layer.branches:
        report = partial(parts.__setitem__, branch.for_images) if split else partial(route, layer.number)
        if branch.experts is not None:
            yield wrapped(branch.experts, "forward", partial(_read_argument, branch, report))
        else:
            for router in branch.routers:
                yield wrapped(router, branch.method, partial(_watch_router, layer.top_k, report))


def _read_argument(branch: Branch, report: Wrapper, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    report(branch.ids(args, kwargs))
    return forward(*args, **kwargs)


def _watch_router(top_k: int, report: Wrapper, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    watcher = LastTopK(top_k)
    with watcher:
        output = forward(*args, **kwargs)
    if watcher.ids is not None:
        report(watcher.ids.flatten(0, -2))
    return output
