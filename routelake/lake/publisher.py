"""The writing half of the commit protocol: data files first, then the commit file, in sequence."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from routelake.lake import commit, keys, token_file
from routelake.lake.commit import Kind
from routelake.lake.manifest import Manifest
from routelake.lake.rollup import Rollup, Stretch
from routelake.lake.segment import Segment
from routelake.lake.store import Store
from routelake.lake.threads import parallel_map
from routelake.lake.token_file import TokenFile


@dataclass
class Batch:
    """What goes into one commit."""

    segments: list[tuple[Segment, datetime]] = field(default_factory=list)  # each with its time of capture
    entries: list[Mapping[str, Any]] = field(default_factory=list)  # of the other kinds


class Publisher:
    """One writer id and its sequence of commits. For one thread at a time."""

    def __init__(self, store: Store, manifest: Manifest, source: str | None = None) -> None:
        self._store = store
        self._manifest = manifest
        self._source = source
        self._writer = ""
        self._sequence = 0
        self._unconfirmed: bytes | None = None

    def publish(self, batch: Batch) -> None:
        """Commit the batch exactly once. After a failure, call again with the same batch."""
        store, run = self._store, self._manifest.name
        if not self._writer:
            self._writer = keys.next_writer(store.list_folders(keys.commits(run)), os.urandom(6))
        landed = False
        while not landed:
            if self._unconfirmed is None:
                self._unconfirmed = commit.encode(self._writer, self._sequence, self._upload(batch) + batch.entries)
            key = keys.commit(run, self._writer, self._sequence)
            # Our own bytes at the key mean that only a reply was lost. Anything else there voids this number and
            # its data files, so the batch goes up again under the next.
            landed = store.put_if_absent(key, self._unconfirmed) or store.get(key) == self._unconfirmed
            self._unconfirmed = None
            self._sequence += 1

    def _upload(self, batch: Batch) -> list[Mapping[str, Any]]:
        """Write the token files and the rollup, and return the segments' entries in the order of their appends."""
        partitions: dict[str, list[Segment]] = defaultdict(list)
        for segment, _ in batch.segments:
            partitions[self._partition(segment.info.request_id)].append(segment)
        jobs: list[Callable[[], Any]] = [partial(self._upload_rollup, batch)]
        jobs += [partial(self._upload_tokens, *partition) for partition in partitions.items()]
        rollup_file, *files = parallel_map(operator.call, jobs)
        places = {segment: place for file in files for segment, place in file.items()}
        shared = {"kind": Kind.SEGMENT, "source": self._source, "rollup_file": rollup_file}
        return [
            vars(segment.info) | places[segment] | shared | {"captured_at": captured_at}
            for segment, captured_at in batch.segments
        ]

    def _partition(self, request_id: str) -> str:
        if self._manifest.partitioning == "request":
            return keys.request_partition(request_id)
        return keys.bucket_partition(request_id, self._manifest.buckets)

    def _upload_tokens(self, partition: str, segments: list[Segment]) -> dict[Segment, dict[str, Any]]:
        # Samples of one prompt lie side by side, where they compress together and are read together.
        segments = sorted(segments, key=lambda segment: segment.info.group_id or "")
        data, firsts = token_file.encode(segments, self._manifest.shape)
        key = keys.token_file(self._manifest.name, partition, self._writer, self._sequence)
        self._store.put(key, data)
        file = vars(TokenFile.describe(key, data))
        return {segment: file | {"segment_row": first} for segment, first in zip(segments, firsts, strict=True)}

    def _upload_rollup(self, batch: Batch) -> str | None:
        rollup = Rollup(self._manifest).add(self._stretch(*captured) for captured in batch.segments)
        if not rollup:
            return None
        key = keys.rollup_file(self._manifest.name, self._writer, self._sequence)
        self._store.put(key, rollup.encode())
        return key

    def _stretch(self, segment: Segment, captured_at: datetime) -> Stretch:
        info = segment.info
        prompt_rows = (info.stop if info.prompt_tokens is None else info.prompt_tokens) - info.start
        cached_rows = info.cached_tokens - info.start
        return Stretch(
            segment.rows, segment.versions, prompt_rows, cached_rows, info.step, info.labels, self._source, captured_at
        )
