"""Opening the run that a command or a server stores into."""

from routelake.errors import NotFoundError
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.models.config import read_shape


def open_run(lake: str, name: str, model: str | ModelShape | None, remedy: str) -> Run:
    """Create the run for this model, or open it and check its shape. `remedy` says how to give a model."""
    opened = Lake(lake)
    shape = read_shape(model) if isinstance(model, str) else model
    try:
        run = opened.run(name)
    except NotFoundError as error:
        if shape is None:
            raise NotFoundError(f"{error}; to create it, {remedy}") from None
        return opened.create_run(name, shape, model=model if isinstance(model, str) else None)
    # The model's name is not compared: its folder differs from machine to machine, and from step to step.
    return run if shape is None else opened.create_run(name, shape)
