"""A run from the start of a training job to its end."""

import logging
from contextlib import ExitStack

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer import Writer
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings

logger = logging.getLogger("routelake.train")


class Job:
    """Opens the run, so that engines can start. One process of the job then calls `begin`, and writes."""

    def __init__(self, settings: Settings, shape: ModelShape, model: str | None = None) -> None:
        self.settings = settings
        self.run = settings.open_run(shape, model)
        self.attempt = 0
        self._writer: Writer | None = None
        self._stack = ExitStack()

    def begin(self, first_step: int) -> None:
        """Whatever an earlier start left at `first_step` or later is superseded, also what it has yet to commit."""
        self.close()
        if first_step > 0 or self.run.request_ids():
            self.attempt = self.run.rewind(first_step)
            logger.warning("run %r goes on from step %d, as attempt %d", self.run.name, first_step, self.attempt)
        else:
            self.attempt = self.run.attempt
        if self.settings.upkeep:
            self._stack.enter_context(self.run.upkeep(**self.settings.retention))
        # It holds only numbers, and a store that is away must not hold the training up for those.
        self._writer = self.run.writer(source="trainer", when_full="drop")
        self._stack.callback(self._writer.close, self.settings.timeout)

    def annotate(self, request_id: str, /, **values: float) -> None:
        self._begun().annotate(request_id, **values)

    def log(self, step: int, tally: Tally, /, **more: float) -> dict[str, float]:
        """Store a step's metrics, each layer's and `more`. Returns those for the trainer's own logger."""
        metrics = tally.metrics()
        self._begun().log(step, **metrics | tally.layer_metrics() | more)
        return metrics

    def close(self) -> None:
        """Commit what was written, and stop the upkeep. The run is not finished: the job may resume."""
        self._writer = None
        self._stack.close()

    def _begun(self) -> Writer:
        if self._writer is None:
            raise InputError("this job is not running: call begin first")
        return self._writer
