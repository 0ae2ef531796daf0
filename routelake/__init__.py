"""A data lake for Mixture-of-Experts routing."""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from routelake.lake.lake import Lake
    from routelake.lake.read.fetching import fetch
    from routelake.lake.read.plan import Plan, split_plans
    from routelake.lake.routing import Routing
    from routelake.lake.run import Run
    from routelake.lake.shape import ModelShape
    from routelake.lake.upkeep.background import Upkeep
    from routelake.lake.upkeep.compact import CompactReport
    from routelake.lake.upkeep.gc import GcReport
    from routelake.lake.upkeep.verify import VerifyReport
    from routelake.lake.write.batch_queue import WriterStats
    from routelake.lake.write.writer import Writer
    from routelake.lake.write.writer_process import WriterProcess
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
    "Plan",
    "RouteLakeError",
    "Routing",
    "Run",
    "StorageError",
    "Upkeep",
    "VerifyReport",
    "Writer",
    "WriterProcess",
    "WriterStats",
    "connect",
    "fetch",
    "split_plans",
]

# Every process of vLLM and SGLang imports this package for its entry points, so the rest loads on first use.
_HOMES = {
    "CompactReport": "routelake.lake.upkeep.compact",
    "GcReport": "routelake.lake.upkeep.gc",
    "Lake": "routelake.lake.lake",
    "ModelShape": "routelake.lake.shape",
    "Plan": "routelake.lake.read.plan",
    "Routing": "routelake.lake.routing",
    "Run": "routelake.lake.run",
    "Upkeep": "routelake.lake.upkeep.background",
    "VerifyReport": "routelake.lake.upkeep.verify",
    "Writer": "routelake.lake.write.writer",
    "WriterProcess": "routelake.lake.write.writer_process",
    "WriterStats": "routelake.lake.write.batch_queue",
    "connect": "routelake.query",
    "fetch": "routelake.lake.read.fetching",
    "split_plans": "routelake.lake.read.plan",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'routelake' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
