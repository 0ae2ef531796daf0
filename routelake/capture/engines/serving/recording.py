"""One engine process's recorder and writer, held so that nothing of ours raises into the engine."""

import threading
from dataclasses import asdict
from typing import Any

from routelake.capture.engines.serving.guard import Guard
from routelake.capture.engines.serving.options import Options
from routelake.capture.recorder import Recorder
from routelake.lake.shape import ModelShape
from routelake.lake.write.writer_process import WriterProcess

_WAIT_SECONDS = 5.0  # for room in the staging; a writer that takes longer is stuck
CLOSE_SECONDS = 3.0  # vLLM gives a worker 5 seconds to stop


class Recording:
    """A rank that `stores` nothing opens no lake. `recorder_options` go to the `Recorder`."""

    def __init__(
        self, options: Options, shape: ModelShape, *, model: str, engine: str, stores: bool, **recorder_options: Any
    ) -> None:
        self.writer: WriterProcess | None = None
        # After an error the table may no longer mirror the engine's cache, so every row in it is forgotten.
        self.guard = Guard(lambda: self.recorder.clear_requests())
        if stores:
            # Only the writer drops rows, when its spool is full. So a finish waits for a copy, and never for the store.
            writer_options = {"source": engine, "when_full": "drop"} | options.for_writer()
            self.writer = WriterProcess(options.open_run(shape, model), **writer_options)
        try:
            self.recorder = Recorder(
                self.writer,
                shape=shape,
                staging_bytes=options.staging_bytes,
                when_full="wait",
                wait_seconds=_WAIT_SECONDS,
                **recorder_options,
            )
        except BaseException:
            if self.writer is not None:
                self.writer.close()
            raise

    def stats(self) -> dict[str, float]:
        """See `METRICS`. A rank that stores nothing has none."""
        if self.writer is None:
            return {}
        writer = self.writer.stats
        counters = self.recorder.counters
        return asdict(counters) | {
            "lost_requests": counters.lost_requests + writer.dropped_segments,
            "rows_dropped": counters.rows_dropped + writer.dropped_rows,
            "errors": self.guard.num_errors,
            "commits": writer.commits,
            "commit_retries": writer.retries,
            "commit_delay_seconds": writer.last_commit_seconds,
            "queued_batches": writer.queued_batches,
            "spool_bytes": writer.spool_bytes,
        }

    def begin_flush(self) -> None:
        """Commit what has finished, without waiting for it."""

        def commit() -> None:
            try:
                self.recorder._commit()
            except Exception as error:
                self.guard.count("flushing", error)

        threading.Thread(target=commit, name="routelake-flush", daemon=True).start()

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Commit what has finished, or spool it if the store takes longer than `timeout`."""
        with self.guard("closing"):
            self.recorder.close()
        if self.writer is not None:
            with self.guard("closing"):
                self.writer.close(timeout)
