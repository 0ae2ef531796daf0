"""The states of a writer's queue, of each batch in it, and of its attempts at a commit."""

import math
import threading
import time
from dataclasses import dataclass, field
from enum import Enum, auto

from routelake.lake.write.batch_encoding import Batch
from routelake.lake.write.committer import Prepared
from routelake.lake.write.spool import SpooledBatch

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0


class State(Enum):
    """Of the queue."""

    OPEN = auto()
    PAUSED = auto()  # the process is dying of SIGTERM: `add` waits, since it could not keep what it took
    CLOSED = auto()  # `add` is refused, and the threads end once all is committed
    HALTED = auto()  # the interpreter is exiting: the threads end now


class Stage(Enum):
    """Of a batch. It only moves down this list, and may skip stages."""

    FILLING = auto()  # it takes more entries; only the last batch does
    FULL = auto()
    ENCODING = auto()  # a thread has taken it, to encode it ahead of its turn
    SPOOLED = auto()  # it has left the memory
    COMMITTED = auto()


@dataclass(eq=False)
class QueuedBatch:
    due: float  # when to commit it
    stage: Stage = Stage.FILLING
    spool_by: float = math.inf  # set by a flush with a timeout
    batch: Batch | None = None  # None once it is only in the spool
    nbytes: int = 0  # in memory
    likely_shared: int = 0  # of those
    spooled: SpooledBatch | None = None
    prepared: Prepared | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # orders spooling against the put of the commit

    def stop_filling(self) -> None:
        if self.stage is Stage.FILLING:
            self.stage = Stage.FULL


@dataclass
class Attempts:
    """The attempts at commits, numbered from 1, and the back-off between those that fail."""

    begun: int = 0
    awaited: int = 0  # a flush waits for this one, so no back-off comes before it
    failed: int = 0  # the one that raised `error`
    error: Exception | None = None  # of the last to end
    backoff: float = 0.0
    retry_at: float = 0.0

    def next_at(self) -> float:
        return self.retry_at if self.begun >= self.awaited else 0.0

    def fail(self, error: Exception) -> None:
        self.failed, self.error = self.begun, error
        self.backoff = min(2 * self.backoff, _MAX_BACKOFF) or _FIRST_BACKOFF
        self.retry_at = time.monotonic() + self.backoff

    def succeed(self) -> None:
        self.error, self.backoff, self.retry_at = None, 0.0, 0.0
