"""The writing half of the commit protocol: data files first, then the commit file, in sequence."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from routelake.lake import commit, keys, token_file
from routelake.lake.commit import Kind
from routelake.lake.errors import NotFoundError
from routelake.lake.manifest import Manifest
from routelake.lake.rollup import Rollup, Stretch
from routelake.lake.segment import Segment
from routelake.lake.store import Store
from routelake.lake.threads import parallel_map
from routelake.lake.token_file import TokenFile


@dataclass
class Batch:
    """What goes into one commit."""

    segments: list[Segment] = field(default_factory=list)
    entries: list[Mapping[str, Any]] = field(default_factory=list)  # of the other kinds


@dataclass(frozen=True)
class Prepared:
    """A commit whose data files are stored. Anyone may put it, any number of times."""

    writer: str
    sequence: int
    data: bytes


class Publisher:
    """A writer id and its sequence of commits. For one thread at a time."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._writer = ""
        self._sequence = 0

    def prepare(self, batch: Batch) -> Prepared:
        """Store the batch's token files and rollup. After a failure, call again."""
        if not self._writer:
            self._writer = self._keys.next_writer(self._store.list_names(self._keys.area("commits"), self._keys.uid))
            self._sequence = 0
        stem = self._keys.writers_stem(self._writer, self._sequence)
        partitions: dict[str, list[Segment]] = defaultdict(list)
        for segment in batch.segments:
            partitions[self._partition(segment.info.request_id)].append(segment)
        jobs: list[Callable[[], Any]] = [self._check_run, partial(self._upload_rollup, stem, batch.segments)]
        jobs += [partial(self._upload_tokens, stem, *partition) for partition in partitions.items()]
        _, rollup_file, *files = parallel_map(operator.call, jobs)
        places = {segment: place for file in files for segment, place in file.items()}
        shared = {"kind": Kind.SEGMENT, "rollup_file": rollup_file}
        entries = [vars(segment.info) | places[segment] | shared for segment in batch.segments]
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
        """Commit these entries as all that this publisher will ever write."""
        while not self.confirm(self.prepare(Batch(entries=[*entries, {"kind": Kind.SEAL}]))):
            pass

    def _check_run(self) -> None:
        current = Manifest.read(self._store, self._keys.folder)
        if current is None or current.uid != self._manifest.uid:
            raise NotFoundError(f"run {self._manifest.name!r} is no longer in {self._store.url}")

    def _partition(self, request_id: str) -> str:
        if self._manifest.partitioning == "request":
            return keys.request_partition(request_id)
        return keys.bucket_partition(request_id, self._manifest.buckets)

    def _upload_tokens(self, stem: str, partition: str, segments: list[Segment]) -> dict[Segment, dict[str, Any]]:
        # Samples of one prompt lie side by side, where they compress together and are read together.
        segments = sorted(segments, key=lambda segment: segment.info.group_id or "")
        data, firsts = token_file.encode(segments, self._manifest.shape)
        key = self._keys.token_file(partition, stem)
        self._store.put(key, data)
        file = vars(TokenFile.describe(key, data))
        return {segment: file | {"segment_row": first} for segment, first in zip(segments, firsts, strict=True)}

    def _upload_rollup(self, stem: str, segments: list[Segment]) -> str | None:
        rollup = Rollup(self._manifest).add(map(_stretch, segments))
        if not rollup:
            return None
        key = self._keys.rollup_file(stem)
        self._store.put(key, rollup.encode())
        return key


def _stretch(segment: Segment) -> Stretch:
    info = segment.info
    prompt_rows = (info.stop if info.prompt_tokens is None else info.prompt_tokens) - info.start
    cached_rows = info.cached_tokens - info.start
    return Stretch(
        segment.rows, segment.versions, prompt_rows, cached_rows, info.step, info.labels, info.source, info.captured_at
    )
