"""Which attempt a writer's entries belong to."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from routelake.lake.catalog.listing import Listing
from routelake.lake.catalog.rewinds import read_timeline
from routelake.lake.format.commit import Kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.timeline import Timeline
from routelake.lake.store import MissingObjectError, Store

logger = logging.getLogger("routelake")

CHECK_SECONDS = 60.0  # between a writer's looks for a rewind, which only serve to warn

Entry = Mapping[str, Any]


class WriterAttempts:
    """What one writer knows of the run's rewinds."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.timeline = Timeline()
        self._store, self._keys, self._name = store, manifest.keys, manifest.name
        self._opened_at = datetime.now(UTC)
        self._checked_at = time.monotonic()
        self._warned: set[tuple[str, int]] = set()

    def learn(self, listing: Listing) -> None:
        self.timeline = read_timeline(self._store, self._keys, listing.attempts, self.timeline)
        self._checked_at = time.monotonic()

    def check_now_and_then(self) -> None:
        if time.monotonic() >= self._checked_at + CHECK_SECONDS:
            self._checked_at = time.monotonic()
            with suppress(MissingObjectError):
                self.timeline = read_timeline(self._store, self._keys, [self.timeline.attempt + 1], self.timeline)

    def is_known(self, entry: Entry) -> bool:
        """False if its writer could not ask the store, or was told of an attempt that this one has not seen."""
        attempt = entry.get("attempt", 0)
        return attempt is not None and attempt <= self.timeline.attempt

    def of(self, entry: Entry, adopted: bool) -> int:
        """After `learn`. No entry is stored under an attempt that has not begun: it would pass for that one's work."""
        if (attempt := entry["attempt"]) is None:
            return self.timeline.attempt_at(entry["captured_at"] if adopted else self._opened_at)
        if attempt > self.timeline.attempt:
            self._warn_once("there is no attempt %d, so what was given it goes to the newest", attempt)
        return int(min(attempt, self.timeline.attempt))

    def warn_if_superseded(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.get("kind") == Kind.ANNOTATION and entry.get("attempt", 0) < self.timeline.attempt:
                self._warn_once(
                    "annotations of attempt %d count only for the requests that it wrote and a rewind has left. "
                    "To annotate the restarted job's requests, open the writer after the rewind",
                    entry.get("attempt", 0),
                )
        late = [entry for entry in entries if entry.get("step") is not None]
        if late := [entry for entry in late if entry.get("attempt", 0) < self.timeline.attempt]:
            attempts, steps = (np.array([entry.get(name, 0) for entry in late]) for name in ("attempt", "step"))
            for attempt in set(attempts[~self.timeline.holds(attempts, steps)].tolist()):
                self._warn_once(
                    "a rewind has superseded what is being written for attempt %d. If it is the restarted job's work, "
                    "open the writer after the rewind, or give `attempt` with each request",
                    attempt,
                )

    def _warn_once(self, message: str, attempt: int) -> None:
        if (message, attempt) not in self._warned:
            self._warned.add((message, attempt))
            logger.warning("run %r: %s", self._name, message % attempt)
