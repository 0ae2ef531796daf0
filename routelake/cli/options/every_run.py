"""What `verify` and `compact` do without `--run`: all runs in turn, of which a bad one does not stop the others."""

from collections.abc import Callable

from routelake.cli.output.terminal import note
from routelake.errors import NotFoundError, RouteLakeError
from routelake.lake.internal import read_runs
from routelake.lake.lake import Lake
from routelake.lake.run import Run


class ChosenRuns:
    def __init__(self, url: str, name: str | None) -> None:
        lake, self._named = Lake(url), name is not None
        self._failures: dict[str, RouteLakeError] = {}
        if name is not None:
            self._runs = [lake.run(name)]
            return
        opened = read_runs(lake, lambda run: run)
        self._runs, self._failures = list(opened.found.values()), dict(opened.unreadable)
        if not self._runs and not self._failures:
            raise NotFoundError(f"there are no runs in {lake.url}")

    def apply(self, work: Callable[[Run], None]) -> None:
        """Raises, once all have had their turn, if any failed."""
        for run in self._runs:
            try:
                work(run)
            except RouteLakeError as error:
                if self._named:
                    raise
                if isinstance(error, NotFoundError):  # deleted meanwhile, so there is nothing to do
                    note(f"Run {run.name!r} is left out: {error}")
                else:
                    self._failures[run.name] = error
        raise_failures(self._failures)


def raise_failures(failures: dict[str, RouteLakeError]) -> None:
    if failures:
        raise RouteLakeError("; ".join(f"run {name!r}: {error}" for name, error in sorted(failures.items())))
