"""The record of one `delete`: what was asked for, and when. A batch that comes out of a spool is held against it."""

from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa

from routelake.lake.format import parquet

_TEXTS = parquet.list_of(pa.string())
SCHEMA = pa.schema(
    {
        "deleted_at": parquet.TIME,
        "request_ids": _TEXTS,
        "prefix": pa.string(),
        "steps": parquet.list_of(pa.int64()),
        "found": _TEXTS,
    }
)


@dataclass(frozen=True)
class Deletion:
    deleted_at: datetime
    request_ids: frozenset[str] | None  # a condition that was not given is None
    prefix: str | None
    steps: range | None
    found: frozenset[str]  # the requests that were in `steps`, since their later segments may not be

    def matches(self, request_id: str, step: int | None) -> bool:
        return request_id in self.found or (
            (self.request_ids is None or request_id in self.request_ids)
            and request_id.startswith(self.prefix or "")
            and (self.steps is None or (step is not None and step in self.steps))
        )

    def encode(self) -> bytes:
        row = vars(self) | {"found": sorted(self.found)}
        if self.request_ids is not None:
            row["request_ids"] = sorted(self.request_ids)
        if self.steps is not None:
            row["steps"] = [min(max(end, 0), 2**63 - 1) for end in (self.steps.start, self.steps.stop)]
        table = pa.Table.from_pylist([row], SCHEMA)
        return parquet.encode(SCHEMA, [table], use_dictionary=False, write_statistics=False)

    @classmethod
    def decode(cls, data: bytes, location: str) -> "Deletion":
        with parquet.damage_named(location):
            [row] = parquet.decode(data, SCHEMA, location).to_pylist()
        request_ids = None if row["request_ids"] is None else frozenset(row["request_ids"])
        steps = None if row["steps"] is None else range(*row["steps"])
        return cls(row["deleted_at"], request_ids, row["prefix"], steps, frozenset(row["found"]))
