"""The writing half of the commit protocol: data files first, then the commit file, in sequence."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from routelake.errors import NotFoundError
from routelake.lake.catalog.manifests import read_manifest
from routelake.lake.format import commit, keys, token_file
from routelake.lake.format.commit import Kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.rollup import Rollup, Stretch
from routelake.lake.format.segment import Segment
from routelake.lake.format.token_file import TokenFile
from routelake.lake.store import Store
from routelake.lake.threads import one_core, parallel_map


@dataclass(frozen=True)
class _TokenData:
    partition: str
    data: memoryview
    first_rows: dict[Segment, int]


@dataclass(frozen=True)
class _Encoded:
    rollup: bytes | None
    token_files: list[_TokenData]


@dataclass
class Batch:
    """What goes into one commit."""

    segments: list[Segment] = field(default_factory=list)
    entries: list[Mapping[str, Any]] = field(default_factory=list)  # of the other kinds
    encoded: _Encoded | None = None
    encoding: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Prepared:
    """A commit whose data files are stored. Anyone may put it, any number of times."""

    writer: str
    sequence: int
    data: bytes


class Committer:
    """A writer id and its sequence of commits. Only `encode` may be called from a second thread."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._writer = ""
        self._sequence = 0

    def encode(self, batch: Batch) -> _Encoded:
        """The batch's data files, made once. They do not depend on the commit's number, so this can be done ahead."""
        with batch.encoding:
            if batch.encoded is None:
                partitions: dict[str, list[Segment]] = defaultdict(list)
                for segment in batch.segments:
                    partitions[self._partition(segment.info.request_id)].append(segment)
                jobs: list[Callable[[], Any]] = [partial(self._encode_rollup, batch.segments)]
                jobs += [partial(self._encode_tokens, *partition) for partition in partitions.items()]
                rollup, *token_files = parallel_map(operator.call, jobs)
                batch.encoded = _Encoded(rollup, token_files)
            return batch.encoded

    def prepare(self, batch: Batch) -> Prepared:
        """Store the batch's token files and rollup. After a failure, call again."""
        if not self._writer:
            self._writer = self._keys.next_writer(self._store.list_names(self._keys.area("commits"), self._keys.uid))
            self._sequence = 0
        encoded, stem = self.encode(batch), self._keys.writers_stem(self._writer, self._sequence)
        jobs: list[Callable[[], Any]] = [self._check_run]
        shared: dict[str, Any] = {"kind": Kind.SEGMENT, "rollup_file": None}
        if encoded.rollup:
            shared["rollup_file"] = self._keys.rollup_file(stem)
            jobs.append(partial(self._store.put, shared["rollup_file"], encoded.rollup))
        places: dict[Segment, dict[str, Any]] = {}
        for file in encoded.token_files:
            key = self._keys.token_file(file.partition, stem)
            jobs.append(partial(self._store.put, key, file.data))
            place = shared | vars(TokenFile.describe(key, file.data))
            places |= {segment: place | {"segment_row": row} for segment, row in file.first_rows.items()}
        parallel_map(operator.call, jobs)
        entries = [vars(segment.info) | places[segment] for segment in batch.segments]
        return Prepared(
            self._writer, self._sequence, commit.encode(self._writer, self._sequence, entries + batch.entries)
        )

    def confirm(self, prepared: Prepared) -> bool:
        """Put the commit. After a failure, call again. False if gc fenced its writer: prepare the batch anew."""
        key = self._keys.commit(prepared.writer, prepared.sequence)
        # The same bytes at the key mean that only a reply was lost.
        landed = self._store.put_if_absent(key, prepared.data) or self._store.get(key) == prepared.data
        if prepared.writer == self._writer:
            self._writer, self._sequence = (self._writer if landed else ""), self._sequence + 1
        return landed

    def commit_alone(self, entries: list[Mapping[str, Any]]) -> None:
        """Commit these entries as all that this committer will ever write."""
        while not self.confirm(self.prepare(Batch(entries=[*entries, {"kind": Kind.SEAL}]))):
            pass

    def _check_run(self) -> None:
        current = read_manifest(self._store, self._keys.folder)
        if current is None or current.uid != self._manifest.uid:
            raise NotFoundError(f"run {self._manifest.name!r} is no longer in {self._store.url}")

    def _partition(self, request_id: str) -> str:
        if self._manifest.partitioning == "request":
            return keys.request_partition(request_id)
        return keys.bucket_partition(request_id, self._manifest.buckets)

    def _encode_tokens(self, partition: str, segments: list[Segment]) -> _TokenData:
        # Samples of one prompt lie side by side, where they compress together and are read together.
        segments = sorted(segments, key=lambda segment: segment.info.group_id or "")
        with one_core():
            data, first_rows = token_file.encode(segments, self._manifest.shape)
        return _TokenData(partition, data, dict(zip(segments, first_rows, strict=True)))

    def _encode_rollup(self, segments: list[Segment]) -> bytes | None:
        with one_core():
            rollup = Rollup(self._manifest).add(map(_stretch, segments))
        return rollup.encode() if rollup else None


def _stretch(segment: Segment) -> Stretch:
    info = segment.info
    prompt_rows = (info.stop if info.prompt_tokens is None else info.prompt_tokens) - info.start
    cached_rows = info.cached_tokens - info.start
    return Stretch(
        segment.rows, segment.versions, prompt_rows, cached_rows, info.step, info.labels, info.source, info.captured_at
    )
