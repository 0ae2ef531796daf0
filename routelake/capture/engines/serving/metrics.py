"""A recording's figures, under the names that they have in an engine's /metrics."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

PREFIX = "routelake_"


class Metric(NamedTuple):
    kind: Literal["counter", "gauge"]
    help: str


# The keys of `Recording.stats`.
METRICS = {
    "requests": Metric("counter", "Requests handed to the writer."),
    "lost_requests": Metric("counter", "Requests that were not stored at all."),
    "rows_captured": Metric("counter", "Tokens handed to the writer with their routing."),
    "rows_missing": Metric("counter", "Tokens stored without routing, because none could be trusted."),
    "rows_dropped": Metric("counter", "Tokens whose routing was given up: no room, or recording was suspended."),
    "errors": Metric("counter", "Errors of routelake that were kept from the engine."),
    "commits": Metric("counter", "Batches committed to the lake."),
    "commit_retries": Metric("counter", "Failed attempts at a commit."),
    "commit_delay_seconds": Metric("gauge", "How long the last batch took to commit, from when it was due."),
    "queued_batches": Metric("gauge", "Batches not yet committed, in memory or in the spool."),
    "spool_bytes": Metric("gauge", "Bytes that wait on the local disk for the store."),
}


def total(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The figures of several processes as one: their sum, or the longest of their delays."""
    parts = list(parts)
    return {
        name: (max if name.endswith("_seconds") else sum)([0, *(part.get(name, 0) for part in parts)])
        for name in METRICS
    }
