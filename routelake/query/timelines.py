"""Which attempt of each run a connection shows, and under what name."""

from collections.abc import Callable

from routelake import validation
from routelake.errors import NotFoundError
from routelake.lake.internal import ByRun, Snapshot


def name_beside_others(snapshot: Snapshot) -> str:
    """The run's name, with "@ATTEMPT" if the snapshot is of an abandoned attempt."""
    name, state = snapshot.manifest.name, snapshot.state
    return f"{name}@{state.attempt}" if state.timeline.abandoned else name


def shown(
    runs: ByRun[Snapshot], attempt: int | None, abandoned: bool, warn: Callable[[str], None]
) -> dict[str, Snapshot]:
    snapshots = dict(runs.found)
    if attempt is not None:
        attempt = validation.whole_number("attempt", attempt)
        newest = max((snapshot.attempt for snapshot in snapshots.values()), default=attempt)
        if attempt > newest and not runs.unreadable:
            raise NotFoundError(f"no run of this lake has attempt {attempt}: the newest is {newest}")
        snapshots = {name: snapshot.as_of(attempt) for name, snapshot in snapshots.items()}
    if validation.flag("abandoned", abandoned):
        for past in [each.as_of(number) for each in snapshots.values() for number in range(each.attempt)]:
            if (name := name_beside_others(past)) in runs.found or name in runs.unreadable:
                warn(f"attempt {past.attempt} of run {past.manifest.name!r} is left out: {name!r} is a run's name")
            else:
                snapshots[name] = past
    return snapshots
