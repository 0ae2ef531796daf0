"""Wrappers around the methods of one object. Classes are never changed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from routelake.errors import InputError
from routelake.models.moe import MoeLayer


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)` from now on."""
    vars(owner)[name] = _method(owner, name, wrapper)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrap`, for the length of a `with` block."""
    return _attribute(owner, name, _method(owner, name, wrapper))


def _method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, name, None)
    if original is None:
        raise InputError(f"this release of transformers is not supported: {type(owner).__name__} has no {name}")

    @functools.wraps(original)  # transformers reads the signatures of its own methods
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


@contextmanager
def tapped(layers: list[MoeLayer], route: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `route(layer number, ids)` whenever a layer's experts run.

    This replaces `forward` and adds no hook, because torch.compile does not guard on hooks: code compiled before
    the recording would never report, and code compiled during it would go on reporting.
    """

    def tap(layer: MoeLayer) -> Callable[..., Any]:
        original, number = layer.experts.forward, layer.number

        def forward(*args: Any, **kwargs: Any) -> Any:
            route(number, layer.ids(args, kwargs))
            return original(*args, **kwargs)

        return forward

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_attribute(layer.experts, "forward", tap(layer)))
        yield


@contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    had, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had:
            own[name] = before
        else:
            del own[name]
