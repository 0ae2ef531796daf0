"""One engine process's recorder and writer, held so that nothing of ours raises into the engine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from routelake.capture.engines.serving.options import Options
from routelake.capture.recorder import Recorder
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer_process import WriterProcess

logger = logging.getLogger("routelake.capture")


class Recording:
    """A rank that `stores` nothing opens no lake. `recorder_options` go to the `Recorder`."""

    def __init__(
        self, options: Options, shape: ModelShape, *, model: str, engine: str, stores: bool, **recorder_options: Any
    ) -> None:
        self.writer: WriterProcess | None = None
        self._num_errors = 0
        self._logged: set[tuple[str, type]] = set()
        if stores:
            self.writer = WriterProcess(options.open_run(shape, model), **{"source": engine} | options.for_writer())
        try:
            self.recorder = Recorder(self.writer, shape=shape, staging_bytes=options.staging_bytes, **recorder_options)
        except BaseException:
            if self.writer is not None:
                self.writer.close()
            raise

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Keep an error from the engine. The table may no longer mirror its cache, so every row in it is forgotten."""
        try:
            yield
        except Exception as error:
            self.count_error(doing, error)
            with suppress(Exception):
                self.recorder.clear_requests()

    def count_error(self, doing: str, error: Exception) -> None:
        self._num_errors += 1
        if (doing, type(error)) not in self._logged:
            self._logged.add((doing, type(error)))
            logger.error("routelake failed while %s (see its metrics for later errors)", doing, exc_info=error)

    def stats(self) -> dict[str, float]:
        """See `METRICS`. A rank that stores nothing has none."""
        if self.writer is None:
            return {}
        writer = self.writer.stats
        return asdict(self.recorder.counters) | {
            "errors": self._num_errors,
            "commits": writer.commits,
            "commit_retries": writer.retries,
            "commit_delay_seconds": writer.last_commit_seconds,
            "queued_batches": writer.queued_batches,
            "spool_bytes": writer.spool_bytes,
        }

    def close(self) -> None:
        """Commit or spool what has finished."""
        for part in filter(None, (self.recorder, self.writer)):
            try:
                part.close()
            except Exception as error:
                self.count_error("closing", error)


def log_through(engine_logger: logging.Logger) -> None:
    """Show our warnings where the engine shows its own: its logging setup leaves other loggers without a handler."""
    ours = logging.getLogger("routelake")
    ours.parent = engine_logger
    for name, each in logging.root.manager.loggerDict.items():
        if name.partition(".")[0] == "routelake" and isinstance(each, logging.Logger):
            each.disabled = False
