"""The writing half of the commit protocol: data files first, then the commit file, in sequence."""

import logging
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from routelake.lake.write.repeats import BatchLayout, Place, Repeats, may_be_cut

logger = logging.getLogger("routelake")

_UPGRADE_SECONDS = 1.0  # between looks for an upgrade, while entries are refused for want of one
_REVISED = {Kind.ANNOTATION, Kind.METRIC}  # of these, the value that was flushed last counts


@dataclass(frozen=True)
class Prepared:
    """A commit whose data files are stored. Anyone may put it, any number of times."""

    writer: str
    sequence: int
    data: bytes
    seals: bool = False


class Committer:
    """A writer id and its sequence of commits. A second thread may call `encode`, `manifest_for` and `likely_shared`.

    It takes up to `memory_bytes` to remember what it has stored.
    """

    def __init__(self, store: Store, manifest: Manifest, memory_bytes: int = 0) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._writer = ""
        self._sequence = 0
        self._revision_key = ""  # the last that this writer id has claimed
        self._begun: list[Any] = []  # the signature of the files that may be on their way for this number
        self._repeats = Repeats(store, manifest, memory_bytes)
        self._layout = BatchLayout()  # of what was prepared for this number, less its rows
        self._is_fresh = False  # it has not been put yet, so what it leans on has just been checked
        self._outdated = Outdated(store, manifest)
        self._attempts = WriterAttempts(store, manifest)
        self._markers = Markers(store, self._keys, "")
        self._next_check = 0.0
        self.on_landed: Callable[[str, int, bytes], None] | None = None

    def manifest_for(self, entry: Mapping[str, Any]) -> Manifest:
        """As of the last commit. If that version cannot hold the entry, see whether the run has been upgraded."""
        if self._manifest.version.lacks(entry) and time.monotonic() >= self._next_check:
            with suppress(StorageError):
                self._check_run()
            self._next_check = time.monotonic() + _UPGRADE_SECONDS
        return self._manifest

    def likely_shared(self, segment: Segment) -> int:
        """Its bytes that will probably become references, since the engine's cache served them."""
        cached = max(segment.info.cached_tokens - segment.info.start, 0) if self._manifest.share_prefixes else 0
        return segment.nbytes * cached // len(segment.token_ids)

    def current_attempt(self) -> int | None:
        """The run's, for a writer that is being opened. None if the store is out of reach."""
        with suppress(StorageError):
            self._look()
            return self._attempts.timeline.attempt
        return None

    def encode(self, batch: Batch, after: Sequence[Batch] = ()) -> Encoded:
        """The batch's data files, made once. This can be done ahead, `after` the batches that are to land before it."""
        with self._repeats.lock:
            for each in (*after, batch):
                each.layout = each.layout or self._repeats.lay_out(self._manifest, each.segments, ahead=True)
        with batch.encoding:
            assert batch.layout is not None
            if batch.encoded is None:
                batch.encoded = encode_files(self._manifest, batch.layout.stored, batch.layout.counted, batch.threads)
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
        layout = self._sound_layout(batch)
        # A put that timed out may still land, so its key must never be given other rows.
        if not self._writer or self._begun not in ([], layout.signature):
            self._writer = self._keys.next_writer(self._look().writers)
            self._sequence, self._revision_key = 0, ""
            self._markers = Markers(self._store, self._keys, self._writer)
            self._repeats.release()
            layout = self._sound_layout(batch) if layout.sources else layout
        self._begun = layout.signature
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
        places: dict[Segment, Place] = {}
        for file in encoded.token_files:
            key = self._keys.token_file(file.partition, stem)
            jobs.append(partial(self._store.put, key, file.data))
            described = vars(TokenFile.describe(key, file.data))
            places |= {segment: (described, row) for segment, row in file.first_rows.items()}
        parallel_map(operator.call, jobs)
        self._mark()  # it makes a call only if the run has just been upgraded
        entries = self._repeats.entries(layout, places, shared, self._sequence)
        self._layout, self._is_fresh = layout.without_rows(), True
        revision = {commit.REVISION: keys.parse_revision(self._revision_key)}
        entries += [{**entry, **revision} if entry["kind"] in _REVISED else entry for entry in batch.entries]
        if not adopted:
            self._attempts.warn_if_superseded(entries)
        data = commit.encode(self._writer, self._sequence, entries, self._manifest.version)
        return Prepared(self._writer, self._sequence, data, Kind.SEAL in kinds)

    def confirm(self, prepared: Prepared, spooled: SpooledSegments | None = None) -> bool:
        """Put the commit. After a failure, call again. False if its writer id is of no more use: prepare it anew.

        That is so if gc has fenced it, if a put left only part of the file, or if it has become wrong while it waited.
        """
        place = prepared.writer, prepared.sequence
        key, data = self._keys.commit(*place), prepared.data
        if self._is_outdated(prepared, spooled):
            # It may have landed, or be on its way. A fence settles that.
            put_fence(self._store, self._manifest, *place)
            landed = self._store.get(key) == data or self._outdated.has_landed(*place)
        else:  # The same bytes at the key mean that only a reply was lost.
            calls: list[Callable[[], Any]] = [partial(self._store.put_if_absent, key, data)]
            calls += [self._markers.remove_old] if self._markers.has_old else []
            landed = parallel_map(operator.call, calls)[0] or self._store.get(key) == data
        if prepared.writer == self._writer:
            if landed:
                self._repeats.land(self._layout, self._sequence)
            self._writer, self._sequence = (self._writer if landed else ""), self._sequence + 1
            self._begun = []
        if landed and self.on_landed:
            self.on_landed(*place, data)
        if landed and prepared.seals:
            with suppress(StorageError):  # all is committed: the receipt only lets `verify` notice a later loss
                self._store.put(self._keys.seal(*place), b"")
        return landed

    def commit_alone(self, entries: list[Mapping[str, Any]]) -> None:
        """Commit these entries as all that this committer will ever write."""
        while not self.confirm(self.prepare(Batch(entries=[*entries, {"kind": Kind.SEAL}]))):
            pass

    def _sound_layout(self, batch: Batch) -> BatchLayout:
        layout = batch.layout
        while layout is None or not self._repeats.is_sound(layout):
            with batch.encoding, self._repeats.lock:
                if batch.layout is layout:  # or another thread has just made the first
                    batch.layout = self._repeats.lay_out(self._manifest, batch.segments, ahead=False)
                    batch.encoded = None
                layout = batch.layout
        return layout

    def _is_outdated(self, prepared: Prepared, spooled: SpooledSegments | None) -> bool:
        """Whether it would undo a delete, or may have cut a turn whose history has gone since."""
        is_ours = prepared.writer == self._writer
        is_fresh, self._is_fresh = self._is_fresh and is_ours, False
        if is_ours and not is_fresh and not self._repeats.is_sound(self._layout):
            return True
        if not spooled:
            return False
        place = prepared.writer, prepared.sequence
        entries = commit.decode(*place, prepared.data, self._keys.commit(*place)).entries.to_pylist()
        if not is_ours and self._manifest.format_version > 1 and any(map(may_be_cut, entries)):
            return True
        return any(self._outdated.deleted(entries, spooled))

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
        others = list(compress(entries[split:], kept[split:]))
        return Batch(segments, others) if gone else replace(batch, entries=others)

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

        def settled(entry: Mapping[str, Any]) -> dict[str, Any]:
            return {"attempt": self._attempts.of(entry, adopted)} if "attempt" in entry else {}

        if are_known():
            return batch
        self._look()
        if are_known():
            return batch
        segments = [replace(each, info=replace(each.info, **settled(vars(each.info)))) for each in batch.segments]
        return Batch(segments, [{**entry, **settled(entry)} for entry in batch.entries])
