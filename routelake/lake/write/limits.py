"""When a writer commits, and how much it may hold.

The process may grow by twice `max_bytes`. Of `max_bytes`, rows take up to 3/4, the files made of them 1/2, the threads
that encode 1/2, and what the writer remembers of its commits 1/8.
"""

from dataclasses import dataclass

from routelake import validation

_SMALL_BATCH = 1 << 20
_BYTES_FOR_A_THREAD = 24 << 20  # of max_bytes. The allocators keep up to 12 MiB for each thread that encodes.


@dataclass
class Limits:
    batch_bytes: int
    batch_age: float
    max_bytes: int
    spool_bytes: int

    def __post_init__(self) -> None:
        self.batch_bytes = validation.whole_number("batch_bytes", self.batch_bytes, 1)
        self.batch_age = validation.seconds("batch_age", self.batch_age)
        self.max_bytes = validation.whole_number("max_bytes", self.max_bytes, 1)
        self.spool_bytes = validation.whole_number("spool_bytes", self.spool_bytes)
        self.batch_bytes = min(self.batch_bytes, max(self.max_bytes // 8, _SMALL_BATCH))

    @property
    def queue_bytes(self) -> int:
        """For the batches' rows. The rest is towards their files, and under a small limit the one thread's memory."""
        rest = min(max(self.max_bytes // 4, 8 << 20), self.max_bytes // 2)
        return min(self.max_bytes, max(self.max_bytes - rest, _SMALL_BATCH))

    @property
    def ahead_bytes(self) -> int:
        """A batch is encoded ahead of its turn while those before it have no more than this."""
        return max(self.max_bytes // 4, self.max_bytes // 2 - _BYTES_FOR_A_THREAD)

    @property
    def threads(self) -> int:
        """How many may encode at once."""
        return min(max(self.max_bytes // _BYTES_FOR_A_THREAD, 1), 32)
