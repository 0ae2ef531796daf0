"""A run's rewinds, and which steps of which attempt they leave. The newest attempt's file holds them all."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.errors import FormatError
from routelake.lake.format import parquet

SCHEMA = pa.schema({"attempt": pa.int32(), "step": pa.int64(), "rewound_at": parquet.TIME, "launch": pa.string()})

_ALL_STEPS = 2**63 - 1


class Rewind(NamedTuple):
    attempt: int  # the one that it began
    step: int
    rewound_at: datetime
    launch: str | None = None


@dataclass(frozen=True)
class Timeline:
    rewinds: tuple[Rewind, ...] = ()  # those that began attempts 1, 2 and so on
    abandoned: bool = False  # the run has had later attempts, which this timeline leaves out

    @property
    def attempt(self) -> int:
        return len(self.rewinds)

    def until(self, attempt: int) -> "Timeline":
        """As that attempt left it."""
        return self if attempt >= self.attempt else Timeline(self.rewinds[:attempt], abandoned=True)

    def attempt_at(self, moment: datetime) -> int:
        """By the clocks, for a writer that could not ask the store when it was opened."""
        return max((rewind.attempt for rewind in self.rewinds if rewind.rewound_at <= moment), default=0)

    def holds(self, attempts: NDArray[np.integer], steps: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Which segments, metrics or rollup cells are not superseded. Give -1 for no step: no rewind reaches those."""
        ends = [rewind.step - 1 for rewind in self.rewinds] + [_ALL_STEPS]
        last_steps = np.minimum.accumulate(ends[::-1])[::-1]
        held = steps <= last_steps[np.minimum(attempts, self.attempt)]
        return np.asarray(held & (attempts <= self.attempt) if self.abandoned else held)

    def encode(self) -> bytes:
        table = pa.Table.from_pylist([rewind._asdict() for rewind in self.rewinds], SCHEMA)
        return parquet.encode(SCHEMA, [table], use_dictionary=False, write_statistics=False)

    @classmethod
    def decode(cls, attempt: int, data: bytes, location: str) -> "Timeline":
        rewinds = tuple(Rewind(**row) for row in parquet.decode(data, SCHEMA, location).to_pylist())
        if [rewind.attempt for rewind in rewinds] != list(range(1, attempt + 1)):
            raise FormatError(f"{location} is damaged: it does not hold the rewinds of attempts 1 to {attempt}")
        return cls(rewinds)
