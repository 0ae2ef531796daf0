"""Calls that keep their order while some of them wait for numbers from the device.

SGLang's block tables exist only on the device, and the recorder takes them on the host. So they are copied without
waiting, and the call that needs them is made later. Whatever came after it waits too, and thus cannot overwrite the
rows that it will read.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray


class HostCopy:
    """A tensor's values as they are at this point of the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=True, copy=True)  # pinned, if it comes from a GPU
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def has_arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def get(self) -> NDArray[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.numpy()


class Call(NamedTuple):
    function: Callable[..., None]
    arguments: tuple[Any, ...]


class OrderedCalls:
    def __init__(self) -> None:
        self._calls: deque[Call] = deque()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, function: Callable[..., None], *arguments: Any) -> None:
        """An argument that is a `HostCopy` will be passed as an array."""
        self._calls.append(Call(function, arguments))

    def take(self, wait: bool = False) -> Iterator[Call]:
        """The calls before the first whose copies are still on their way, or with `wait` all."""
        while self._calls:
            function, arguments = self._calls[0]
            if not wait and not all(each.has_arrived() for each in arguments if isinstance(each, HostCopy)):
                return
            self._calls.popleft()
            yield Call(function, tuple(each.get() if isinstance(each, HostCopy) else each for each in arguments))
