"""Upkeep beside a job, on a thread of its own."""

import atexit
import logging
import os
import threading
from datetime import UTC, datetime
from typing import Self

from routelake.errors import NotFoundError, RouteLakeError
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import Store
from routelake.lake.upkeep.passes import RunUpkeep, Settings, describe

logger = logging.getLogger("routelake")

_EXIT_SECONDS = 5


class Upkeep:
    """Made by `Run.upkeep`. It never raises into the job: a pass that fails is logged, and the next tries again."""

    def __init__(self, store: Store, manifest: Manifest, settings: Settings) -> None:
        self._name, self._every, self._pid = manifest.name, settings.every, os.getpid()
        self._passes = RunUpkeep(store, manifest, settings)
        self._succeeded_at: datetime | None = None
        self._error: str | None = None
        self._is_deleted = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="routelake-upkeep", daemon=True)  # a kill is safe
        self._thread.start()
        atexit.register(self._end_with_the_process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(last_pass=kind is None)

    @property
    def succeeded_at(self) -> datetime | None:
        """When a pass last ended without an error."""
        return self._succeeded_at

    @property
    def error(self) -> str | None:
        """Why the last pass failed, if it did."""
        return self._error

    def close(self, *, last_pass: bool = True) -> None:
        """Stop, and tend the run once more. Without `last_pass` it does not even wait for a pass that is under way."""
        if self._stop.is_set() or os.getpid() != self._pid:
            return
        self._stop.set()
        if last_pass:
            self._thread.join()
            atexit.unregister(self._end_with_the_process)
            self._tend(is_last=True)

    def _end_with_the_process(self) -> None:
        """A thread that is inside Arrow when the interpreter ends may abort the process, and so change its status."""
        self._stop.set()
        self._thread.join(_EXIT_SECONDS)

    def _loop(self) -> None:
        while True:
            self._tend(is_last=False)
            if self._is_deleted or self._stop.wait(self._every):
                return

    def _tend(self, is_last: bool) -> None:
        if self._is_deleted:
            return
        try:
            self._passes.tend(lambda: self._stop.is_set() and not is_last, is_last)
        except Exception as error:
            self._is_deleted = isinstance(error, NotFoundError)
            if describe(error) != self._error:
                details = not isinstance(error, RouteLakeError)
                logger.warning("upkeep of run %r failed: %s", self._name, describe(error), exc_info=details)
            self._error = describe(error)
        else:
            self._succeeded_at, self._error = datetime.now(UTC), None
