"""The `--ray` option."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from routelake.lake.internal import TaskRunner, locally

RayAddress = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Do the work on this Ray cluster: HOST:PORT, or auto.")
]


@contextmanager
def joined(address: str | None) -> Iterator[TaskRunner]:
    """Where tasks run: on the cluster at `address`, or in this process."""
    if address is None:
        yield locally
        return
    from routelake.cluster import tasks

    with tasks.connected(address):
        yield tasks.on_ray
