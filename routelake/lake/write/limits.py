"""When a writer commits, and how much it may hold."""

from dataclasses import dataclass

from routelake import validation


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
