"""A router's own code, run so that its `torch.topk` comes to us and nothing else does.

A `TorchFunctionMode` sees every call of a router, and that was half of replay's time on the host. Most routers call
`torch.topk` by that name, so a copy of the function with another `torch` among its globals is enough.
"""

import dis
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any

import torch

TopK = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]  # as `__torch_function__` is

_TOP_K: ContextVar[TopK] = ContextVar("top_k")


class _Torch:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def topk(*args: Any, **kwargs: Any) -> Any:
        return _TOP_K.get()(torch.topk, (), args, kwargs)


class _Globals(dict[str, Any]):
    """Other names are looked up in the function's module each time, as they would be."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__(torch=_Torch())
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def can_rebind(method: Any) -> bool:
    return _rebound_method(method) is not None


def call_rebound(top_k: TopK, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function, token = _rebound_method(method), _TOP_K.set(top_k)
    assert function is not None
    try:
        return function(method.__self__, *args, **kwargs)
    finally:
        _TOP_K.reset(token)


def _rebound_method(method: Any) -> FunctionType | None:
    owner: Any = type(getattr(method, "__self__", None))
    return _rebound(method.__func__, owner) if type(method) is MethodType else None


@lru_cache(256)
def _rebound(function: Any, owner: type) -> FunctionType | None:
    """None unless the function has one top-k, spelt `torch.topk`, masks no scores, and has no helper that might."""
    if not isinstance(function, FunctionType) or function.__globals__.get("torch") is not torch:
        return None
    code = function.__code__
    steps = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    owners = [before for before, (_, name) in pairwise(steps) if name == "topk"]
    if owners != [("LOAD_GLOBAL", "torch")] or "masked_fill" in code.co_names:
        return None
    names = [name for name in code.co_names if not hasattr(torch.nn.Module, name)]
    helpers = [getattr(owner, name, function.__globals__.get(name)) for name in names]
    if any(map(callable, helpers)) or "super" in names:
        return None
    copy = FunctionType(
        code.replace(), _Globals(function.__globals__), None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
