"""Work on all runs of a lake, in which one that is damaged, of a newer format or just deleted costs only itself."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from routelake.errors import FormatError, NotFoundError, RouteLakeError
from routelake.lake.catalog.manifests import read_manifest, run_folders
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map

logger = logging.getLogger("routelake")

Result = TypeVar("Result")

# What says that one run cannot be read. A store that is down is no run's fault, and must not pass for a smaller lake.
RUN_FAULTS = (FormatError, MissingObjectError, NotFoundError)


@dataclass(frozen=True)
class ByRun(Generic[Result]):
    """Both by the runs' names, in order."""

    found: Mapping[str, Result]
    unreadable: Mapping[str, RouteLakeError]

    def warned(self) -> list[Result]:
        """What was found, after a warning for each run that is left out."""
        for name, error in self.unreadable.items():
            logger.warning("run %r is left out: %s", name, error)
        return list(self.found.values())


def each_run(store: Store, read: Callable[[Manifest], Result]) -> ByRun[Result]:
    """Call `read` for all runs side by side."""
    found: dict[str, Result] = {}
    unreadable: dict[str, RouteLakeError] = {}

    def visit(folder: str) -> None:
        name = keys.run_name(folder)
        try:
            if manifest := read_manifest(store, folder):
                name = manifest.name
                found[name] = read(manifest)
        except RUN_FAULTS as error:
            unreadable[name] = error

    parallel_map(visit, run_folders(store))
    return ByRun(dict(sorted(found.items())), dict(sorted(unreadable.items())))
