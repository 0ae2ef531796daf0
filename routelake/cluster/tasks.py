"""Running a function over items as Ray tasks."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from routelake.errors import InputError, RouteLakeError

_RETRIES = 5  # after a worker or its node dies. Every task of ours may run twice.


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a running cluster for the length of a command."""
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from error
    try:
        yield
    finally:
        ray.shutdown()


def num_cpus() -> int:
    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


def on_ray(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """The results in order. Only a few tasks for each CPU are out at a time, which bounds what waits in Ray's store."""
    task, shared = ray.remote(max_retries=_RETRIES)(_call), ray.put(function)
    pending: deque[Any] = deque()
    window = 4 * num_cpus()
    try:
        for item in items:
            pending.append(task.remote(shared, item))
            if len(pending) >= window:
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, RouteLakeError):
            raise error.cause from None
        raise RouteLakeError(f"a Ray task failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        for reference in pending:
            ray.cancel(reference)


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def cut(sizes: Sequence[int], target: int) -> list[slice]:
    """Consecutive items in parts of about `target`."""
    part = (np.cumsum(sizes) - sizes) // max(target, 1)
    bounds = [*np.flatnonzero(np.diff(part, prepend=-1)).tolist(), len(sizes)]
    return [slice(low, high) for low, high in pairwise(bounds)]
