"""Making plans, and waiting for requests to become complete."""

import time
from collections.abc import Callable, Iterable, Sequence

from routelake.errors import IncompleteError, StorageError
from routelake.lake.read.plan import Origin, Plan
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError

_FIRST_POLL, MAX_POLL = 0.01, 0.2  # seconds


def locate(snapshot: Snapshot, request_ids: Sequence[str], missing_ok: bool) -> list[Plan | None]:
    plans = plans_of(snapshot, request_ids)
    if not missing_ok:
        snapshot.require(request_ids, plans)
    return [plans.get(request_id) for request_id in request_ids]


def plans_of(snapshot: Snapshot, request_ids: Iterable[str]) -> dict[str, Plan]:
    """Of those of these requests that are there."""
    wanted = set(request_ids)

    def read(newest: Snapshot) -> dict[str, Plan]:
        manifest, url = newest.manifest, Origin.public(newest.store.url)
        origin = Origin(manifest.shape, url, manifest.name, manifest.uid, newest.state.attempt, newest.store.hot_tier)
        return {request_id: Plan(origin, request) for request_id, request in newest.maps(wanted).items()}

    return snapshot.surviving_gc(read)


def await_complete(
    look: Callable[[], Snapshot],
    request_ids: Sequence[str],
    timeout: float,
    missing_ok: bool = False,
    sleep: Callable[[float, Sequence[str]], None] = lambda seconds, _: time.sleep(seconds),
) -> Snapshot:
    """The first snapshot in which all are complete, or with `missing_ok` the last. It waits through an outage too."""
    deadline, pause = time.monotonic() + timeout, _FIRST_POLL
    state, waiting = None, list(request_ids)
    while True:
        try:
            snapshot = look()
            if snapshot.state is not state:
                # A look costs what is still awaited. Only the last asks for all, in case one was deleted meanwhile.
                late = _not_complete(snapshot, waiting)
                waiting = late if late or len(waiting) == len(request_ids) else _not_complete(snapshot, request_ids)
                state = snapshot.state
            if not waiting:
                return snapshot
        except StorageError as error:
            if isinstance(error, MissingObjectError) or time.monotonic() >= deadline:
                raise
        else:
            if time.monotonic() >= deadline:
                if missing_ok:
                    return snapshot
                snapshot.require(waiting, plans_of(snapshot, waiting))
                raise IncompleteError(
                    f"request {waiting[0]!r} of run {snapshot.manifest.name!r} is not complete after {timeout:g} s: "
                    "its final segment or an earlier one has not arrived; timeout=0 reads what is there"
                )
        sleep(max(min(pause, deadline - time.monotonic()), 0), waiting)
        pause = min(1.5 * pause, MAX_POLL)


def _not_complete(snapshot: Snapshot, request_ids: Sequence[str]) -> list[str]:
    _, found = snapshot.surviving_gc(lambda newest: newest.lookup(request_ids))
    complete = set(found["request_id"].filter(found["complete"]).to_pylist())
    return [request_id for request_id in request_ids if request_id not in complete]
