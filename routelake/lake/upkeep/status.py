"""What upkeep leaves in the lake of how it went, for people, alerts and its own next pass. Nothing depends on it."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime

from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.retention import Retention

_TIMES = ("succeeded_at", "failed_at", "listed_at")


@dataclass(frozen=True, kw_only=True)
class UpkeepStatus:
    succeeded_at: datetime | None = None
    failed_at: datetime | None = None
    error: str | None = None  # of the last pass
    every: float | None = None  # seconds between passes. None if no next one is promised.
    retention: Retention = Retention()  # noqa: RUF009 (it is frozen)
    dropped_through_step: int | None = None  # the highest step of which upkeep has dropped a segment
    collected: int = 0  # the last checkpoint whose replaced files have been removed
    listed_at: datetime | None = None  # when gc last looked at all files


def read_upkeep_status(store: Store, manifest: Manifest) -> UpkeepStatus | None:
    """None if the run has never been tended, or the file is unreadable: the next pass writes it anew."""
    try:
        stored = json.loads(store.get(manifest.keys.upkeep_status))
        stored |= {name: stored[name] and datetime.fromisoformat(stored[name]) for name in _TIMES}
        stored["retention"] = Retention(**{name: stored["retention"][name] for name in vars(Retention())})
        return UpkeepStatus(**{name: stored[name] for name in vars(UpkeepStatus())})
    except (MissingObjectError, ValueError, KeyError, TypeError):
        return None


def stored_bytes(store: Store, manifest: Manifest) -> int:
    """Of all the run's files, those that wait for gc included. It lists them."""
    areas = map(manifest.keys.area, (*keys.DATA_AREAS, keys.BOOKKEEPING, "commits", "runs"))
    objects = (item for listing in parallel_map(store.list_objects, areas) for item in listing)
    return sum(item.size for item in objects if manifest.keys.owns(item.key) or item.key == manifest.keys.manifest)


def write_upkeep_status(store: Store, manifest: Manifest, status: UpkeepStatus) -> None:
    store.put(manifest.keys.upkeep_status, json.dumps(asdict(status), default=datetime.isoformat).encode())
