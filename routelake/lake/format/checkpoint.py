"""A checkpoint: the catalog so far, as a small head and a file of entries in order of request id.

The head says which row groups hold which requests, so opening a run and finding one request costs the same at any size.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.format import parquet
from routelake.lake.format.token_file import TokenFile
from routelake.lake.format.versions import NEWEST, FormatVersion

_ROW_GROUP_ENTRIES = 8192


class Cursor(NamedTuple):
    """How far a writer has come."""

    next_sequence: int = 0
    sealed: bool = False
    fenced: bool = False  # gc sealed it, with a commit that stays for ever
    held_from: int | None = None  # its next commit may refer to the token files of its commits from this one on

    def holds(self, sequence: int) -> bool:
        """Whether that commit's token files must stay as they are."""
        return self.held_from is not None and sequence >= self.held_from


class RollupFile(NamedTuple):
    key: str
    steps: list[int | None]
    full: bool  # large enough to be left alone
    expired: bool  # it also counts routing that is no longer kept


@dataclass(frozen=True)
class Head:
    cursors: Mapping[str, Cursor]
    finished: bool
    entries: TokenFile
    first_ids: list[str]  # by row group of `entries`
    last_ids: list[str]
    unsettled: list[str]  # the requests whose overlaps are not resolved
    rollups: list[RollupFile]
    attempt: int = 0  # the run's at the time, which is the one that `finished` speaks of
    newest_expired: datetime | None = None  # the highest `captured_at` of the segments that retention ever dropped

    def encode(self, version: FormatVersion) -> bytes:
        row = vars(self) | {
            "writers": list(self.cursors),
            "cursors": [cursor._asdict() for cursor in self.cursors.values()],
            "held_from": [cursor.held_from for cursor in self.cursors.values()],
            "entries": asdict(self.entries),
        }
        table = pa.Table.from_pylist([row], version.head)
        return parquet.encode(version.head, [table], use_dictionary=False, write_statistics=False)

    @classmethod
    def decode(cls, data: bytes, location: str) -> "Head":
        with parquet.damage_named(location):
            [row] = parquet.decode(data, NEWEST.head, location).to_pylist()
        progress = zip(row["writers"], row["cursors"], row["held_from"] or [None] * len(row["writers"]), strict=True)
        cursors = {writer: Cursor(**cursor, held_from=held_from) for writer, cursor, held_from in progress}
        rollups = [RollupFile(**rollup) for rollup in row["rollups"]]
        row |= {"cursors": cursors, "entries": TokenFile(**row["entries"]), "rollups": rollups}
        return cls(**{part.name: row[part.name] for part in fields(cls)})


def encode_entries(entries: pa.Table, version: FormatVersion) -> tuple[bytes, list[str], list[str]]:
    """The entries file, and the head's `first_ids` and `last_ids`."""
    order = pc.sort_indices(entries["request_id"])
    entries = entries.select(version.entry.names).combine_chunks()
    parts = [order[first : first + _ROW_GROUP_ENTRIES] for first in range(0, len(order), _ROW_GROUP_ENTRIES)]
    row_groups = (entries.take(part) for part in parts)
    data = parquet.encode(version.entry, row_groups, use_dictionary=False, write_statistics=False)
    first_ids, last_ids = ([entries["request_id"][part[end].as_py()].as_py() for part in parts] for end in (0, -1))
    return data, first_ids, last_ids
