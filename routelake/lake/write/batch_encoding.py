"""A batch, and its data files as bytes. They do not depend on the commit's number, so they can be made ahead."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from routelake.lake.format import keys, token_file
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.rollup import Rollup, Stretch
from routelake.lake.format.segment import Segment
from routelake.lake.threads import map_on_cores
from routelake.lake.write.repeats import BatchLayout


@dataclass(frozen=True)
class TokenData:
    partition: str
    data: memoryview
    first_rows: dict[Segment, int]


@dataclass(frozen=True)
class Encoded:
    rollup: bytes | None
    token_files: list[TokenData]


@dataclass
class Batch:
    """What goes into one commit."""

    segments: list[Segment] = field(default_factory=list)
    entries: list[Mapping[str, Any]] = field(default_factory=list)  # of the other kinds
    layout: BatchLayout | None = None
    encoded: Encoded | None = None  # by that layout
    encoding: threading.Lock = field(default_factory=threading.Lock)
    threads: int = 1  # that may encode it


def encode_files(manifest: Manifest, stored: list[Segment], counted: list[Segment], threads: int) -> Encoded:
    """A token file for each partition of the `stored` segments, and the rollup of the `counted`, side by side."""
    partitions: dict[str, list[Segment]] = defaultdict(list)
    for segment in stored:
        partitions[_partition(manifest, segment.info.request_id)].append(segment)
    # The largest first, so that the last to end leaves the other cores idle for the shortest time.
    by_size = sorted(partitions.items(), key=lambda item: -sum(len(segment.token_ids) for segment in item[1]))
    jobs: list[Callable[[], Any]] = [partial(_encode_tokens, manifest, *partition) for partition in by_size]
    jobs.append(partial(_encode_rollup, manifest, counted))
    *token_files, rollup = map_on_cores(operator.call, jobs, threads)
    return Encoded(rollup, token_files)


def _partition(manifest: Manifest, request_id: str) -> str:
    if manifest.partitioning == "request":
        return keys.request_partition(request_id)
    return keys.bucket_partition(request_id, manifest.buckets)


def _encode_tokens(manifest: Manifest, partition: str, segments: list[Segment]) -> TokenData:
    # Samples of one prompt lie side by side, where they compress together and are read together.
    segments = sorted(segments, key=lambda segment: (segment.info.step or 0, segment.info.group_id or ""))
    data, first_rows = token_file.encode(segments, manifest.shape)
    return TokenData(partition, data, dict(zip(segments, first_rows, strict=True)))


def _encode_rollup(manifest: Manifest, segments: list[Segment]) -> bytes | None:
    rollup = Rollup(manifest).add(map(_stretch, segments))
    return rollup.encode() if rollup else None


def _stretch(segment: Segment) -> Stretch:
    info = segment.info
    prompt_rows = (info.stop if info.prompt_tokens is None else info.prompt_tokens) - info.start
    cached_rows = info.cached_tokens - info.start
    cell = info.step, info.labels, info.source, info.captured_at, info.attempt or 0
    return Stretch(segment.rows, segment.versions, prompt_rows, cached_rows, *cell)
