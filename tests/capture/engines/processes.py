"""Starting an engine or a trainer, with all the processes that it starts."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress


@contextmanager
def process_group(command, log, settings, folder=None):
    """The first process, which writes to the file `log`. None of its group outlives the block."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=settings, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
