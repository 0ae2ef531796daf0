"""A data lake for Mixture-of-Experts routing."""

from routelake.lake.errors import (
    ConflictError,
    FormatError,
    IncompleteError,
    InputError,
    MissingExtraError,
    NotFoundError,
    RouteLakeError,
    StorageError,
)
from routelake.lake.lake import Lake
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.writer import Writer
from routelake.query import connect

__all__ = [
    "ConflictError",
    "FormatError",
    "IncompleteError",
    "InputError",
    "Lake",
    "MissingExtraError",
    "ModelShape",
    "NotFoundError",
    "RouteLakeError",
    "Routing",
    "Run",
    "StorageError",
    "Writer",
    "connect",
]
