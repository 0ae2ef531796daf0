"""The writing half of the commit protocol: data files first, then the commit file, in sequence."""

import logging
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import compress
from typing import Any

from routelake.errors import StorageError
from routelake.lake.catalog.listing import Listing
from routelake.lake.catalog.manifests import current_manifest
from routelake.lake.format import commit, keys
from routelake.lake.format.commit import Kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.segment import Segment
from routelake.lake.format.token_file import TokenFile
from routelake.lake.store import Store
from routelake.lake.threads import parallel_map
from routelake.lake.write.attempts import WriterAttempts
from routelake.lake.write.batch_encoding import Batch, Encoded, encode_files
from routelake.lake.write.markers import Markers, put_fence
from routelake.lake.write.outdated import Outdated, SpooledSegments

logger = logging.getLogger("routelake")

_REVISED = {Kind.ANNOTATION, Kind.METRIC}  # of these, the value that was flushed last counts


@dataclass(frozen=True)
class Prepared:
    """A commit whose data files are stored. Anyone may put it, any number of times."""

    writer: str
    sequence: int
    data: bytes
    seals: bool = False


class Committer:
    """A writer id and its sequence of commits. Only `encode` may be called from a second thread."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._writer = ""
        self._sequence = 0
        self._revision_key = ""  # the last that this writer id has claimed
        self._begun: list[
            tuple[str, datetime, int | None]
        ] = []  # the segments whose files may be on their way for this number
        self._outdated = Outdated(store, manifest)
        self._attempts = WriterAttempts(store, manifest)
        self._markers = Markers(store, self._keys, "")

    @property
    def manifest(self) -> Manifest:
        """As of the last commit, so it follows an upgrade."""
        return self._manifest

    def current_attempt(self) -> int | None:
        """The run's, for a writer that is being opened. None if the store is out of reach."""
        with suppress(StorageError):
            self._look()
            return self._attempts.timeline.attempt
        return None

    def encode(self, batch: Batch) -> Encoded:
        """The batch's data files, made once. They do not depend on the commit's number, so this can be done ahead."""
        with batch.encoding:
            if batch.encoded is None:
                batch.encoded = encode_files(self._manifest, batch.segments, batch.segments)
            return batch.encoded

    def prepare(self, batch: Batch, spooled: SpooledSegments | None = None, adopted: bool = False) -> Prepared:
        """Store the batch's token files and rollup. After a failure, call again.

        A batch from the spool comes with `spooled`, and loses what has been deleted since it was appended.
        One that is `adopted` from a dead writer loses what has been corrected too.
        """
        if spooled:
            batch = self._without_outdated(batch, spooled, adopted)
            if not batch.segments and not batch.entries:  # a commit needs an entry, and this one harms nobody
                return Committer(self._store, self._manifest).prepare(Batch(entries=[{"kind": Kind.SEAL}]))
        batch = self._with_known_attempts(batch, adopted)
        segments = [(each.info.request_id, each.info.captured_at, each.info.attempt) for each in batch.segments]
        # A put that timed out may still land, so its key must never be given other rows.
        if not self._writer or self._begun not in ([], segments):
            self._writer = self._keys.next_writer(self._look().writers)
            self._sequence, self._revision_key = 0, ""
            self._markers = Markers(self._store, self._keys, self._writer)
        self._begun = segments
        encoded, stem = self.encode(batch), self._keys.writers_stem(self._writer, self._sequence)
        jobs: list[Callable[[], Any]] = [self._check_run]
        if self._manifest.format_version > 1:
            jobs.append(self._mark)
        kinds = {entry["kind"] for entry in batch.entries}
        if kinds & _REVISED:
            jobs.append(self._claim_revision)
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
        self._mark()  # it makes a call only if the run has just been upgraded
        entries: list[Mapping[str, Any]] = [vars(segment.info) | places[segment] for segment in batch.segments]
        revision = {commit.REVISION: keys.parse_revision(self._revision_key)}
        entries += [{**entry, **revision} if entry["kind"] in _REVISED else entry for entry in batch.entries]
        if not adopted:
            self._attempts.warn_if_superseded(entries)
        data = commit.encode(self._writer, self._sequence, entries, self._manifest.version)
        return Prepared(self._writer, self._sequence, data, Kind.SEAL in kinds)

    def confirm(self, prepared: Prepared, spooled: SpooledSegments | None = None) -> bool:
        """Put the commit. After a failure, call again. False if its writer id is of no more use: prepare it anew.

        That is so if gc has fenced it, if a put left only part of the file, or if it would undo a delete.
        """
        place = prepared.writer, prepared.sequence
        key, data = self._keys.commit(*place), prepared.data
        if spooled and any(self._outdated.deleted(commit.decode(*place, data, key).entries.to_pylist(), spooled)):
            # It may have landed, or be on its way. A fence settles that.
            put_fence(self._store, self._manifest, *place)
            landed = self._store.get(key) == data or self._outdated.has_landed(*place)
        else:  # The same bytes at the key mean that only a reply was lost.
            calls: list[Callable[[], Any]] = [partial(self._store.put_if_absent, key, data)]
            calls += [self._markers.remove_old] if self._markers.has_old else []
            landed = parallel_map(operator.call, calls)[0] or self._store.get(key) == data
        if prepared.writer == self._writer:
            self._writer, self._sequence = (self._writer if landed else ""), self._sequence + 1
            self._begun = []
        if landed and prepared.seals:
            with suppress(StorageError):  # all is committed: the receipt only lets `verify` notice a later loss
                self._store.put(self._keys.seal(*place), b"")
        return landed

    def commit_alone(self, entries: list[Mapping[str, Any]]) -> None:
        """Commit these entries as all that this committer will ever write."""
        while not self.confirm(self.prepare(Batch(entries=[*entries, {"kind": Kind.SEAL}]))):
            pass

    def _without_outdated(self, batch: Batch, spooled: SpooledSegments, adopted: bool) -> Batch:
        others = self._outdated.without_corrected(batch.entries) if adopted else batch.entries
        entries = [vars(segment.info) for segment in batch.segments] + others
        deleted, split = self._outdated.deleted(entries, spooled), len(batch.segments)
        if gone := sorted({entry["request_id"] for entry in compress(entries, deleted)}):
            logger.warning(
                "run %r: %d requests in the spool, such as %r, have been deleted since, and are not sent",
                self._manifest.name,
                len(gone),
                gone[0],
            )
        kept = [not each for each in deleted]
        segments = list(compress(batch.segments, kept))
        return Batch(segments, list(compress(entries[split:], kept[split:])), None if gone else batch.encoded)

    def _claim_revision(self) -> None:
        """Make sure that our annotations rank after all that have been flushed, whoever wrote them.

        Each writer leaves a key for its revision before it commits, so one listing shows whether ours is the last.
        """
        listed = self._store.list_keys(self._keys.bookkeeping(keys.REVISIONS), self._revision_key)
        later = [keys.parse_revision(key) or 0 for key in listed if self._keys.owns(key)]
        if later or not self._revision_key:
            key = self._keys.revision(max([*later, keys.base_revision(self._writer)]) + 1, self._writer)
            self._store.put(key, b"")
            self._revision_key = key

    def _check_run(self) -> None:
        self._manifest = current_manifest(self._store, self._manifest)

    def _mark(self) -> None:
        if self._manifest.format_version > 1:
            self._markers.put(self._sequence)
            self._attempts.check_now_and_then()

    def _look(self) -> Listing:
        listing = Listing.read(self._store, self._keys)
        if listing.upgraded and self._manifest.format_version == 1:
            self._check_run()
        self._attempts.learn(listing)
        return listing

    def _with_known_attempts(self, batch: Batch, adopted: bool) -> Batch:
        def are_known() -> bool:
            entries = [vars(segment.info) for segment in batch.segments] + batch.entries
            return all(map(self._attempts.is_known, entries))

        def settled(entry: Mapping[str, Any]) -> dict[str, int]:
            return {"attempt": self._attempts.of(entry, adopted)} if "attempt" in entry else {}

        if are_known():
            return batch
        self._look()
        if are_known():
            return batch
        segments = [replace(each, info=replace(each.info, **settled(vars(each.info)))) for each in batch.segments]
        return Batch(segments, [{**entry, **settled(entry)} for entry in batch.entries])
