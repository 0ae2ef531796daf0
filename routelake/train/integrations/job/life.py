"""A run from the start of a training job to its end."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from routelake.errors import RouteLakeError
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer import Writer
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings

logger = logging.getLogger("routelake.train")

CLOSE_SECONDS = 30.0  # then a writer leaves the rest in its spool, for the job's next start


class QuietStack(ExitStack):
    """A store that is away at the end must neither hide the trainer's own error nor keep it from saving its model."""

    def __exit__(self, *exception: Any) -> None:
        try:
            super().__exit__(*exception)
        except RouteLakeError as error:
            logger.warning("not all was stored by the end of training: %s", error)


class Job:
    """Opens the run, so that engines can start. One process of the job then enters `running`, and writes."""

    def __init__(self, settings: Settings, shape: ModelShape, model: str | None = None) -> None:
        self.settings = settings
        self.run = settings.open_run(shape, model)
        self._writer: Writer | None = None

    @contextmanager
    def running(self, first_step: int) -> Iterator[int]:
        """Yields the attempt. Whatever an earlier one left at `first_step` or later is superseded.

        A new job's first step is 0 or 1, as its trainer counts. The end commits what was written, and makes a last pass
        of upkeep unless the job has failed. The run is not finished: the job may resume.
        """
        if first_step > 1 or self.run.request_ids():
            attempt = self.run.rewind(first_step)
            logger.warning("run %r goes on from step %d, as attempt %d", self.run.name, first_step, attempt)
        else:
            attempt = self.run.attempt
        with QuietStack() as stack:
            if self.settings.upkeep:
                stack.enter_context(self.run.upkeep(**self.settings.retention))
            # It holds only numbers, and a store that is away must not hold the training up for those.
            self._writer = self.run.writer(source="trainer", when_full="drop")
            stack.callback(self._writer.close, CLOSE_SECONDS)
            yield attempt

    def rollouts(self, attempt: int) -> Run:
        """The run as this job has written it. It keeps its routing if another job starts there, and rewinds it."""
        return self.settings.open_lake().run(self.run.name, attempt=attempt)

    def annotate(self, request_id: str, /, **values: float) -> None:
        self._begun().annotate(request_id, **values)

    def log(self, step: int, tally: Tally | None, /, **more: float) -> dict[str, float]:
        """Store a step's metrics, each layer's and `more`. Returns those for the trainer's own logger."""
        metrics, layers = ({}, {}) if tally is None else (tally.metrics(), tally.layer_metrics())
        self._begun().log(step, **metrics | layers | more)
        return metrics

    def _begun(self) -> Writer:
        assert self._writer is not None
        return self._writer
