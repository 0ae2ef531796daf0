"""All that differs between the format's versions. A run keeps its version until it is upgraded.

In memory, everything has the newest version's shape: reading fills the columns that a file's version lacks with NULL,
and writing leaves them out again. So the rest of the package reads as if there were one version.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from routelake.errors import InputError
from routelake.lake.format import parquet
from routelake.lake.format.parquet import LABELS, TIME, list_of


@dataclass(frozen=True, eq=False)
class FormatVersion:
    number: int
    options: tuple[str, ...]  # the manifest's keys, which are fields of `Manifest`
    kinds: frozenset[str]  # of entries
    entry: pa.Schema  # of commits, and of a checkpoint's entries
    head: pa.Schema  # of a checkpoint's head
    rollup: pa.Schema

    def next(
        self,
        *,
        options: Iterable[str] = (),
        kinds: Iterable[str] = (),
        entry: Mapping[str, pa.DataType] = {},
        head: Mapping[str, pa.DataType] = {},
        rollup: Mapping[str, pa.DataType] = {},
    ) -> "FormatVersion":
        """The version after this one, with these additions. Nothing is ever taken away."""
        return FormatVersion(
            self.number + 1,
            (*self.options, *options),
            self.kinds.union(kinds),
            parquet.with_optional(self.entry, entry),
            parquet.with_optional(self.head, head),
            parquet.with_optional(self.rollup, rollup),
        )

    def refuse(self, what: str) -> InputError:
        return InputError(
            f"a run of format version {self.number} cannot hold {what}: run `routelake upgrade` on it first"
        )

    def lacks(self, entry: Mapping[str, Any]) -> list[str]:
        """What only a later version can hold of an entry, or of some of its columns. Attempt 0 is like none."""
        if self is NEWEST:
            return []
        used = [name for name in self._later_columns if entry.get(name) is not None]
        used = [name for name in used if name != "attempt" or entry[name]]
        return used if (kind := entry.get("kind", "segment")) in self.kinds else [*used, kind]

    def check(self, entry: Mapping[str, Any]) -> None:
        if too_new := self.lacks(entry):
            raise self.refuse(", ".join(too_new))

    @cached_property
    def _later_columns(self) -> list[str]:
        return sorted(set(NEWEST.entry.names).difference(self.entry.names))


def _records(**parts: pa.DataType) -> pa.DataType:
    return list_of(pa.struct(parts))


RANGES = _records(start=pa.int32(), stop=pa.int32())
_TEXTS = list_of(pa.string())
_FILE = {"file": pa.string(), "file_size": pa.int64(), "footer_size": pa.int32(), "footer_crc": pa.int64()}

VERSION_1 = FormatVersion(
    number=1,
    options=(
        "name",
        "shape",
        "partitioning",
        "buckets",
        "keep_order",
        "ranked",
        "rollup_labels",
        "model",
        "metadata",
        "uid",
    ),
    kinds=frozenset({"segment", "annotation", "delete", "finish", "seal", "fence"}),
    entry=pa.schema(
        {
            "kind": pa.string(),
            "writer": pa.string(),
            "sequence": pa.int64(),
            "index": pa.int32(),
            "request_id": pa.string(),
            # a segment
            "start": pa.int32(),
            "stop": pa.int32(),
            "num_rows": pa.int32(),
            "missing": RANGES,
            "missing_reason": pa.string(),
            "prefix_crc": pa.int64(),
            "prompt_tokens": pa.int32(),
            "responses": RANGES,  # more positions that were sampled, as compaction learned from other segments
            "cached_tokens": pa.int32(),
            "step": pa.int64(),
            "policy_version": pa.int64(),
            "policy_text": pa.string(),
            "group_id": pa.string(),
            "labels": LABELS,
            "final": pa.bool_(),
            "finish_reason": pa.string(),
            "source": pa.string(),
            "captured_at": TIME,
            # where it lies
            **_FILE,
            "segment_row": pa.int32(),
            "rollup_file": pa.string(),
            # an annotation
            "annotations": pa.map_(pa.string(), pa.float64()),
            # a delete
            "target_writer": pa.string(),
            "target_sequence": pa.int64(),
            "target_index": pa.int32(),
        }
    ),
    head=pa.schema(
        {
            "writers": _TEXTS,
            "cursors": _records(next_sequence=pa.int64(), sealed=pa.bool_(), fenced=pa.bool_()),
            "finished": pa.bool_(),
            "entries": pa.struct(_FILE),
            "first_ids": _TEXTS,
            "last_ids": _TEXTS,
            "unsettled": _TEXTS,
            "rollups": _records(key=pa.string(), steps=list_of(pa.int64()), full=pa.bool_(), expired=pa.bool_()),
        }
    ),
    rollup=pa.schema(
        {
            "step": pa.int64(),
            "labels": LABELS,
            "source": pa.string(),
            "captured_at": TIME,
            "policy_version": pa.int64(),
            "phase": pa.string(),
            "cached": pa.bool_(),
            "layer": pa.int32(),
            "tokens": list_of(pa.int64()),  # by expert
        }
    ),
)

VERSION_2 = VERSION_1.next(
    options=["share_prefixes"],
    kinds=["metric", "hold", "inherit"],
    entry={
        "attempt": pa.int32(),
        "parent": pa.string(),
        "episode": pa.string(),
        # a reference: the beginning of a segment, in rows that another entry brought
        "whole_stop": pa.int32(),
        "inherited": pa.int32(),
        "hides_logprobs": pa.bool_(),
    },
    head={
        "attempt": pa.int32(),
        "held_from": list_of(pa.int64()),
        "parts": _records(
            files=_records(key=pa.string(), first_id=pa.string(), last_id=pa.string(), size=pa.int64()),
            metrics=pa.string(),
            ledger=pa.string(),
            index=pa.string(),
            entries=pa.int64(),
            size=pa.int64(),
        ),
        "rollup_details": _records(number=pa.int64(), cells=pa.int64(), size=pa.int64(), newest=TIME),
        "waiting": _TEXTS,
        "newest_expired": TIME,
        "covered_until": TIME,
        "written_at": TIME,
        "previous": pa.string(),
        "replaced": _TEXTS,
    },
    rollup={"attempt": pa.int32()},
)

VERSIONS = {version.number: version for version in [VERSION_1, VERSION_2]}
NEWEST = VERSIONS[max(VERSIONS)]  # new runs get it
