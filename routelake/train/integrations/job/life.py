"""A run from the start of a training job to its end."""

import logging
from contextlib import ExitStack

from routelake.errors import InputError, RouteLakeError
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer import Writer
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings

logger = logging.getLogger("routelake.train")

CLOSE_SECONDS = 30.0  # then a writer leaves the rest in its spool, for the job's next start


def close_quietly(stack: ExitStack) -> None:
    """A store that is away at the end must neither hide the trainer's own error nor keep it from saving its model."""
    try:
        stack.close()
    except RouteLakeError as error:
        logger.warning("not all was stored by the end of training: %s", error)


class Job:
    """Opens the run, so that engines can start. One process of the job then calls `begin`, and writes."""

    def __init__(self, settings: Settings, shape: ModelShape, model: str | None = None) -> None:
        self.settings = settings
        self.run = settings.open_run(shape, model)
        self.attempt = 0
        self._writer: Writer | None = None
        self._stack = ExitStack()

    def begin(self, first_step: int) -> None:
        """Whatever an earlier start left at `first_step` or later is superseded, also what it has yet to commit.

        A new job's first step is 0 or 1, as its trainer counts.
        """
        self.close()
        if first_step > 1 or self.run.request_ids():
            self.attempt = self.run.rewind(first_step)
            logger.warning("run %r goes on from step %d, as attempt %d", self.run.name, first_step, self.attempt)
        else:
            self.attempt = self.run.attempt
        if self.settings.upkeep:
            self._stack.enter_context(self.run.upkeep(**self.settings.retention))
        # It holds only numbers, and a store that is away must not hold the training up for those.
        self._writer = self.run.writer(source="trainer", when_full="drop")
        self._stack.callback(self._writer.close, CLOSE_SECONDS)

    def annotate(self, request_id: str, /, **values: float) -> None:
        self._begun().annotate(request_id, **values)

    def log(self, step: int, tally: Tally | None, /, **more: float) -> dict[str, float]:
        """Store a step's metrics, each layer's and `more`. Returns those for the trainer's own logger."""
        metrics, layers = ({}, {}) if tally is None else (tally.metrics(), tally.layer_metrics())
        self._begun().log(step, **metrics | layers | more)
        return metrics

    def close(self) -> None:
        """Commit what was written, and stop the upkeep. The run is not finished: the job may resume."""
        self._writer = None
        close_quietly(self._stack)

    def _begun(self) -> Writer:
        if self._writer is None:
            raise InputError("this job is not running: call begin first")
        return self._writer
