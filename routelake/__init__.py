"""A data lake for Mixture-of-Experts routing."""

from routelake.errors import (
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
from routelake.lake.upkeep.compact import CompactReport
from routelake.lake.upkeep.gc import GcReport
from routelake.lake.upkeep.verify import VerifyReport
from routelake.lake.write.batch_queue import WriterStats
from routelake.lake.write.writer import Writer
from routelake.query import connect

__all__ = [
    "CompactReport",
    "ConflictError",
    "FormatError",
    "GcReport",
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
    "VerifyReport",
    "Writer",
    "WriterStats",
    "connect",
]
