"""Keeping our errors out of an engine."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger("routelake.capture")


class Guard:
    """Counts every error, and logs the first of each kind. `recover` puts things in a safe state after one."""

    def __init__(self, recover: Callable[[], object] = lambda: None) -> None:
        self.num_errors = 0
        self._recover = recover
        self._logged: set[tuple[str, type]] = set()

    @contextmanager
    def __call__(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.count(doing, error)
            with suppress(Exception):
                self._recover()

    def count(self, doing: str, error: Exception) -> None:
        self.num_errors += 1
        if (doing, type(error)) not in self._logged:
            self._logged.add((doing, type(error)))
            logger.error("routelake failed while %s (see its metrics for later errors)", doing, exc_info=error)
