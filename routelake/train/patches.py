"""Wrapping one object's function for a while, and telling whether a checkpoint is what calls it."""

from collections.abc import Callable
from typing import Any

import torch

# Compiled code would keep one batch's routing, so torch.compile has to stop at our functions and call out. Unlike
# torch.compiler.disable, this does not load the compiler into every process that only reads batches.
never_compiled = torch._compile._disable_dynamo


class Override:
    """While entered, `owner.name(...)` calls `wrapper(original, ...)`, in place of any outer Override of it."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._own, self._name, self._wrapper = vars(owner), name, wrapper
        current = getattr(owner, name)
        self._original: Callable[..., Any] = current._original if isinstance(current, Override) else current
        self._before = self._own.get(name)

    def __enter__(self) -> None:
        self._own[self._name] = self

    def __exit__(self, *exception: object) -> None:
        if self._before is None:
            del self._own[self._name]
        else:
            self._own[self._name] = self._before

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)


def in_backward() -> bool:
    """Whether autograd is running, so that a forward pass now is a checkpoint's recomputation."""
    return bool(torch._C._current_graph_task_id() != -1)


def checkpoint_signs() -> tuple[bool, object]:
    """A reentrant checkpoint runs its function without gradients, and the other kind under a hook of its own."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return not torch.is_grad_enabled(), pack if "checkpoint" in getattr(pack, "__module__", "") else None
