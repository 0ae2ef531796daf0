"""A checkpoint: the catalog so far, as a small head and entries in order of request id.

In version 1 the entries are one file. From version 2 they are parts, as in an LSM tree: the newest part that names a
request has all its entries. Either way the head says where a request lies, so finding one costs the same at any size.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.format import parquet
from routelake.lake.format.token_file import TokenFile
from routelake.lake.format.versions import NEWEST, FormatVersion

ENTRIES_AT_ONCE = 8192  # in a row group of version 1, and in a file of a part: what a lookup decodes
GONE = "gone"  # the kind of a part's only row for a request that an older part has, and that is no more

# Rollups are merged long after an entry is written, so a part has a rollup's number in place of its key.
PART_SCHEMA = NEWEST.entry.append(pa.field("rollup", pa.int64()))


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
    # Version 1 stores none of the rest.
    number: int = 0  # it counts the entries whose `rollup` is at most this, and above that of the file before
    cells: int = 0
    size: int = 0
    newest: datetime | None = None  # no segment that it counts was captured later


class EntriesFile(NamedTuple):
    key: str
    first_id: str
    last_id: str
    size: int


class Part(NamedTuple):
    files: list[EntriesFile]  # in order of request id. No request lies in two.
    metrics: str | None  # a file of the entries that belong to no request, which add to those of the other parts
    ledger: str
    id_index: str | None  # a small part has none
    entries: int
    size: int  # of all these files

    @property
    def keys(self) -> list[str]:
        return [*(file.key for file in self.files), *filter(None, (self.metrics, self.ledger, self.id_index))]


@dataclass(frozen=True, kw_only=True)
class Head:
    cursors: Mapping[str, Cursor]
    finished: bool
    unsettled: list[str]  # the requests whose overlaps are not resolved
    rollups: list[RollupFile]
    # Only a head that was written in version 1 has these.
    entries: TokenFile | None = None
    first_ids: list[str] = field(default_factory=list)  # by row group of `entries`
    last_ids: list[str] = field(default_factory=list)
    # Only a later one has these.
    parts: list[Part] = field(default_factory=list)  # the oldest first
    attempt: int = 0  # the run's at the time, which is the one that `finished` speaks of
    waiting: list[str] = field(default_factory=list)  # those of `unsettled` that the next compaction may settle
    newest_expired: datetime | None = None  # the highest `captured_at` of the segments that retention ever dropped
    covered_until: datetime | None = None  # the same of all segments that a checkpoint has covered
    written_at: datetime | None = None
    previous: str | None = None  # the `identity` of the head that it was made from
    replaced: list[str] = field(default_factory=list)  # the files that it has put out of use

    @property
    def identity(self) -> str:
        """A key that no other head has. Its number is not enough, since gc frees old numbers."""
        return self.entries.file if self.entries else self.parts[-1].ledger

    def encode(self, version: FormatVersion) -> bytes:
        row = vars(self) | {
            "writers": list(self.cursors),
            "cursors": [cursor[:3] for cursor in self.cursors.values()],
            "held_from": [cursor.held_from for cursor in self.cursors.values()],
            "entries": self.entries and asdict(self.entries),
            "rollups": [rollup[:4] for rollup in self.rollups],
            "rollup_details": [rollup[4:] for rollup in self.rollups],
        }
        table = pa.Table.from_pylist([row], version.head)
        return parquet.encode(version.head, [table], use_dictionary=False, write_statistics=False)

    @classmethod
    def decode(cls, data: bytes, location: str) -> "Head":
        with parquet.damage_named(location):
            [row] = parquet.decode(data, NEWEST.head, location).to_pylist()
        progress = zip(row["writers"], row["cursors"], row["held_from"] or [None] * len(row["writers"]), strict=True)
        details = row["rollup_details"] or [{"number": number} for number in range(len(row["rollups"]))]
        row |= {
            "cursors": {writer: Cursor(**cursor, held_from=held_from) for writer, cursor, held_from in progress},
            "entries": row["entries"] and TokenFile(**row["entries"]),
            "rollups": [RollupFile(**rollup, **more) for rollup, more in zip(row["rollups"], details, strict=True)],
            "parts": list(map(_part, row["parts"] or ())),
        }
        return cls(**{part.name: row[part.name] for part in fields(cls) if row[part.name] is not None})


def _part(stored: dict[str, Any]) -> Part:
    files, *others = stored.values()
    return Part([EntriesFile(**file) for file in files], *others)


def encode_entries(entries: pa.Table, version: FormatVersion) -> tuple[bytes, list[str], list[str]]:
    """Version 1's file of entries, and the head's `first_ids` and `last_ids`."""
    order = pc.sort_indices(entries["request_id"])
    entries = entries.select(version.entry.names).combine_chunks()
    parts = [order[first : first + ENTRIES_AT_ONCE] for first in range(0, len(order), ENTRIES_AT_ONCE)]
    row_groups = (entries.take(part) for part in parts)
    data = parquet.encode(version.entry, row_groups, use_dictionary=False, write_statistics=False)
    first_ids, last_ids = ([entries["request_id"][part[end].as_py()].as_py() for part in parts] for end in (0, -1))
    return data, first_ids, last_ids


def encode_part_file(rows: pa.Table, version: FormatVersion) -> bytes:
    rows = rows.select(["rollup", *version.entry.names])
    return parquet.encode(rows.schema, [rows], use_dictionary=["file"], write_statistics=False)
