"""Counting what goes wrong, and warning of it."""

import logging
from collections import Counter

from cachetools import TTLCache

from routelake.lake.threads import PerProcess, new_lock

logger = logging.getLogger("routelake")

_WARNING_SECONDS = 10.0


class Tally:
    """A fault tends to come with every reply, so each kind is logged only now and then, with its count so far."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._just_logged: TTLCache[str, bool] = TTLCache(256, _WARNING_SECONDS)
        self._lock = PerProcess(new_lock)

    def add(self, kind: str, message: str, amount: int = 1) -> None:
        with self._lock():
            self._counts[kind] += amount
            if kind in self._just_logged:
                return
            self._just_logged[kind], total = True, self._counts[kind]
        logger.warning("routelake: %s (%s so far)", message, f"{total:,}")

    def counts(self) -> dict[str, int]:
        with self._lock():
            return dict(self._counts)
