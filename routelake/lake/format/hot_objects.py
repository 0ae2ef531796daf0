"""What lies in a hot tier: a *record* with each segment's rows, and an *index* of each request's entries.
It also has a copy of each commit that has landed.

Only an index changes. It may be stale or partial, so readers hold it against the catalog. All three end in
a CRC-32 of their key and bytes. Neither outlives a job, so a change of layout only needs another _ROOT.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from routelake.lake.format import packing
from routelake.lake.format.segment import Segment
from routelake.lake.shape import ModelShape

_ROOT = "routelake-1"
_PREFIX_BYTES = 48  # of a request's id stand in its keys, for deletes by prefix
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def moment_at(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


@dataclass(frozen=True)
class HotKeys:
    """Users' text enters them only as hex digits, so each is also a regular expression that matches itself."""

    folder: str

    @classmethod
    def of(cls, lake_url: str, uid: str = "") -> "HotKeys":
        """A run's, or without a uid the whole lake's. A copy of a lake has the same uids, so its URL counts too."""
        return cls(f"{_ROOT}/{hashlib.sha256(lake_url.encode()).hexdigest()[:16]}/{uid}")

    def index(self, request_id: str) -> str:
        return f"{self._request(request_id)}/index"

    def new_record(self, request_id: str, attempt: int) -> str:
        return f"{self._request(request_id)}/{attempt}-{os.urandom(8).hex()}"

    def commit(self, writer: str, sequence: int) -> str:
        return f"{self.folder}/of-{writer}.{sequence}"

    def everything(self) -> str:
        return f"^{self.folder}"

    def with_prefix(self, prefix: str) -> str:
        """A long prefix matches more than it should, which costs only misses."""
        return f"^{self.folder}/{prefix.encode()[:_PREFIX_BYTES].hex()}"

    def records_before(self, attempt: int) -> str:
        return f"^{self.folder}/.*/({'|'.join(map(str, range(attempt)))})-"

    def _request(self, request_id: str) -> str:
        text = request_id.encode()
        return f"{self.folder}/{text[:_PREFIX_BYTES].hex()}.{hashlib.sha256(text).hexdigest()[:32]}"


class HotEntry(NamedTuple):
    """A segment or an annotation, as it was appended."""

    columns: dict[str, Any]  # those of its commit's entry that are known, with `captured_at` in microseconds
    after: list[tuple[str, int]]  # the request and `captured_at` of what its writer will commit before it
    due_by: float  # seconds since 1970. If it is not committed by then, its writer is taken for dead.
    record: str | None = None
    record_size: int = 0


class Record(NamedTuple):
    start: int
    word_columns: list[str]
    words: packing.Words
    columns: dict[str, NDArray[Any]]  # by the token file's names


class Place(NamedTuple):
    """Stands where an entry names its token file: the rows are in this record too, or so far only there."""

    file: str  # empty before the commit
    segment_row: int
    start: int
    record: str
    record_size: int

    def __str__(self) -> str:
        return f"{self.file}#{self.segment_row:010d}#{self.start}#{self.record}#{self.record_size}"

    @classmethod
    def parse(cls, name: str) -> "Place | None":
        if "#" not in name:  # a key has it only escaped
            return None
        file, segment_row, start, record, size = name.split("#")
        return cls(file, int(segment_row), int(start), record, int(size))


def encode_index(key: str, entries: Sequence[HotEntry]) -> bytes:
    return b"".join(_with_checksum(key, [json.dumps(entries, separators=(",", ":")).encode()]))


def decode_index(key: str, data: bytes) -> list[HotEntry] | None:
    """None if it fails its checksum."""
    body = _checked(key, data)
    return None if body is None else [HotEntry(*entry) for entry in json.loads(bytes(body))]


def encode_copy(key: str, data: bytes) -> list[Any]:
    return _with_checksum(key, [data])


def decode_copy(key: str, data: bytes) -> bytes | None:
    """None if it fails its checksum."""
    body = _checked(key, data)
    return None if body is None else bytes(body)


def encode_record(key: str, segment: Segment, shape: ModelShape) -> list[Any]:
    """In pieces, most of which are the segment's own arrays."""
    info = segment.info
    sizes = [info.start, info.stop - info.start, info.num_rows, packing.word_columns(shape, shape.moe_layers)]
    head = json.dumps(sizes).encode()
    head += b" " * (-len(head) % 8)
    arrays = segment.rows.words, segment.versions, segment.token_ids, segment.logprobs
    flat = (np.ascontiguousarray(array).reshape(-1) for array in arrays if array.size)
    return _with_checksum(key, [len(head).to_bytes(8, "little") + head, *flat])


def decode_record(key: str, data: bytes) -> Record | None:
    """None if it fails its checksum."""
    if (body := _checked(key, data)) is None:
        return None
    at = 8 + int.from_bytes(body[:8], "little")
    start, num_tokens, num_rows, names = json.loads(bytes(body[8:at]))
    words = np.frombuffer(body, np.int64, len(names) * num_rows, at).reshape(len(names), num_rows)
    at, columns = at + words.nbytes, {}
    for name, kind in (("policy_version", np.int64), ("token_id", np.int32), ("logprob", np.float32)):
        columns[name] = np.frombuffer(body, kind, num_tokens, at)
        at += columns[name].nbytes
    return Record(start, names, words, columns)


def _with_checksum(key: str, pieces: list[Any]) -> list[Any]:
    crc = zlib.crc32(key.encode())
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return [*pieces, crc.to_bytes(4, "little")]


def _checked(key: str, data: bytes) -> memoryview | None:
    body = memoryview(data)[:-4]
    return body if _with_checksum(key, [body])[1] == data[-4:] else None
