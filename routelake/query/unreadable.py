"""The runs that a connection leaves out: those whose catalog is damaged or of a newer format, and deleted ones."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from routelake.errors import FormatError, NotFoundError, RouteLakeError, StorageError
from routelake.lake.internal import RUN_FAULTS, Snapshot
from routelake.lake.store import MissingObjectError
from routelake.query.tables import RunTables

Result = TypeVar("Result")


class OutdatedError(StorageError):
    """The run is whole, but gc has removed files of the connection's snapshot."""


class UnreadableRuns:
    """A run that is found unreadable, at once or by a later query, stays so for the connection."""

    def __init__(
        self, readable: Collection[str], unreadable: Mapping[str, RouteLakeError], warn: Callable[[str], None]
    ) -> None:
        self.names = sorted({*readable, *unreadable})
        self._errors: dict[str, RouteLakeError] = {}
        self._warn = warn
        self._lock = threading.Lock()
        for name, error in unreadable.items():
            self._add(name, error)

    def __len__(self) -> int:
        return len(self._errors)

    def __contains__(self, name: str) -> bool:
        return name in self._errors

    def refuse(self, name: str) -> None:
        """Raise if the run is unreadable."""
        if error := self._errors.get(name):
            raise type(error)(f"run {name!r} cannot be read: {error}")

    def pass_over(self, name: str, asked_for: bool) -> None:
        """Raise unless a query may answer without this unreadable run."""
        if asked_for or len(self._errors) == len(self.names) or isinstance(self._errors[name], OutdatedError):
            self.refuse(name)

    def from_catalog(self, run: RunTables, read: Callable[[RunTables], Result]) -> Result | None:
        """None if the run is unreadable. A checkpoint's entries are read only when a query needs them."""
        if run.name not in self._errors:
            try:
                return read(run)
            except RUN_FAULTS as error:
                self._add(run.name, _explained(run.snapshot, error))
        return None

    def explain(self, run: RunTables, error: RouteLakeError) -> RouteLakeError:
        """A bad token file or rollup fails only the queries that need it, unless the whole run was deleted."""
        explained = _explained(run.snapshot, error)
        if isinstance(explained, NotFoundError):
            self._add(run.name, explained)
        return explained

    def _add(self, name: str, error: RouteLakeError) -> None:
        with self._lock:
            is_new = self._errors.setdefault(name, error) is error
        # With no run left to answer from, each query fails and says why.
        if is_new and len(self._errors) < len(self.names) and not isinstance(error, OutdatedError):
            self._warn(f"run {name!r} is left out: {error}")


def _explained(snapshot: Snapshot, error: RouteLakeError) -> RouteLakeError:
    """A file may be missing because it is lost, because its run was deleted, or because compaction replaced it."""
    if not any(isinstance(each, MissingObjectError) for each in (error, error.__cause__)):
        return error

    def outdated(newest: Snapshot) -> RouteLakeError:
        if newest is snapshot:
            raise error
        return OutdatedError(f"{error}; the run was compacted after this connection was made, so connect again")

    try:
        return snapshot.surviving_gc(outdated)
    except NotFoundError as deleted:
        return deleted
    except (FormatError, MissingObjectError):
        return error
