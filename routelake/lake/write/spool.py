"""Batches on the local disk, for while the store is down or slow.

Each writer has a folder, which it holds a lock on. The next writer of the same run takes over any folder whose lock is
free. NNN.batch is a batch as a commit file and a token file. NNN.commit is the commit that may already have been put
for it, which is what keeps it from being stored twice.

A batch's file is removed only once it is committed, and a folder only once a listing shows no batch in it.
"""

import errno
import hashlib
import logging
import os
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from routelake.errors import FormatError, StorageError
from routelake.lake.format import checksum, commit, token_file
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.segment import Segment, SegmentInfo
from routelake.lake.store import Store
from routelake.lake.store.files import write_file
from routelake.lake.threads import cached_property, map_on_cores
from routelake.lake.write.batch_encoding import Batch
from routelake.lake.write.committer import Prepared
from routelake.lake.write.outdated import Entry

logger = logging.getLogger("routelake")

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # no fault of the file's
_NUMBERS = ["kind", "request_id", "step", "annotations", "captured_at", "attempt"]  # of annotations and metrics
_STEP = ["request_id", "stop", "final", "step", "captured_at"]
_lock_files: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def default_folder() -> Path:
    if chosen := os.environ.get("ROUTELAKE_SPOOL"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "routelake" / "spool"
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir()) / "routelake-spool"


class SpoolFullError(Exception):
    pass


class UnreadableError(Exception):
    pass


class SpooledBatch:
    def __init__(self, path: Path, manifest: Manifest, adopted: bool = False) -> None:
        self.path = path
        self.adopted = adopted
        self.size = path.stat().st_size
        self.unsent = False  # this writer has given up on it
        self._note = path.with_suffix(".commit")
        self._shape = manifest.shape

    def load(self, threads: int = 1) -> Batch:
        """Raises FormatError if the file is damaged or gone, and StorageError if it is worth another try."""
        location = str(self.path)
        try:
            data = _read(self.path)
        except UnreadableError:
            self.unsent = True
            raise
        entries, split = self._entries(data)
        decode = partial(token_file.decode, shape=self._shape, location=location)
        [tokens] = map_on_cores(decode, [memoryview(data)[split:]], threads)
        numbers = entries.filter(among(entries, "kind", [Kind.ANNOTATION.value, Kind.METRIC.value]))
        batch = Batch(entries=numbers.select(_NUMBERS).to_pylist(), threads=threads)
        first = 0
        for row in of_kind(entries, Kind.SEGMENT).select([part.name for part in fields(SegmentInfo)]).to_pylist():
            missing = tuple((hole["start"], hole["stop"]) for hole in row["missing"])
            info = SegmentInfo(**row | {"missing": missing, "labels": tuple(row["labels"])})
            own = tokens[first : first + info.stop - info.start]
            rows = PackedRows(own.words[:, : info.num_rows], own.valid[: info.num_rows])
            batch.segments.append(Segment(info, own.token_id, own.logprob, own.policy_version, rows))
            first += info.stop - info.start
        return batch

    @cached_property
    def steps(self) -> pa.Table:
        """Of each segment, what decides its request's step. A bad file has none, and is reported in its turn."""
        with suppress(UnreadableError, FormatError):
            return of_kind(self._entries(_read(self.path))[0], Kind.SEGMENT).select(_STEP)
        return commit.EMPTY.select(_STEP)

    def _entries(self, data: bytes) -> tuple[pa.Table, int]:
        """Also where the token file begins."""
        split = 8 + int.from_bytes(data[:8], "little")
        return commit.decode("", 0, data[8:split], str(self.path)).entries, split

    def prepared(self) -> Prepared | None:
        """The commit that was noted, unless the note is damaged: to store twice is better than to store that."""
        with suppress(UnreadableError, FormatError, IndexError):
            data = _read(self._note)
            entries = commit.decode("", 0, data, str(self._note)).entries
            return Prepared(entries["writer"][0].as_py(), entries["sequence"][0].as_py(), data)
        return None

    def note(self, prepared: Prepared) -> None:
        try:
            write_file(self._note, prepared.data)
        except OSError as error:  # a full disk must not keep the spool from draining
            logger.warning("cannot write %s (%s): a crash now would store that batch twice", self._note, error)

    def remove(self) -> None:
        try:
            for path in (self.path, self._note):  # in this order: a batch without its note would be sent again
                path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("cannot remove %s, which is committed: %s", self.path, error)

    def set_aside(self) -> None:
        self.unsent = True
        with suppress(OSError):
            self.path.rename(self.path.with_suffix(".damaged"))


def segments_in(batches: Iterable[SpooledBatch], request_ids: Collection[str]) -> list[Entry]:
    steps = pa.concat_tables(batch.steps for batch in batches)
    return list(steps.filter(among(steps, "request_id", request_ids)).to_pylist())


class Spool:
    def __init__(self, folder: Path, store: Store, manifest: Manifest) -> None:
        lake = hashlib.sha256(store.url.encode()).hexdigest()[:16]
        self.folder = folder.expanduser().absolute() / f"{lake}-{manifest.uid}"
        self._manifest = manifest
        self._own: Path | None = None
        self._locks: dict[Path, IO[bytes]] = {}
        self._pending: Counter[Path] = Counter()  # how many batches of each folder are queued
        self._changing = threading.Lock()  # guards the three above
        self._count = 0

    def adopt(self) -> list[SpooledBatch]:
        """The batches that this run's earlier writers on this machine left behind, oldest first."""
        batches = []
        with self._unless_unreadable(self.folder):
            for folder in sorted(self.folder.iterdir()):
                if not folder.name.startswith(".") and folder not in self._locks:
                    with self._unless_unreadable(folder), self._changing:
                        batches += self._take_over(folder)
        return batches

    def write(self, batch: Batch, prepared: Prepared | None, room: int) -> SpooledBatch:
        entries = [vars(segment.info) | {"kind": Kind.SEGMENT} for segment in batch.segments] + batch.entries
        head = commit.encode("", 0, entries)
        encode = partial(token_file.encode, shape=self._manifest.shape)
        [(tokens, _)] = map_on_cores(encode, [batch.segments], batch.threads)
        data = [len(head).to_bytes(8, "little"), head, *checksum.added_in_pieces(tokens)]
        if sum(map(len, data)) > room:
            raise SpoolFullError("it has reached spool_bytes")
        with self._changing:
            try:
                self._count += 1
                path = self._own_folder() / f"{self._count:010d}.batch"
                if prepared:
                    write_file(path.with_suffix(".commit"), prepared.data)
                write_file(path, data)
                spooled = SpooledBatch(path, self._manifest)
            except OSError as error:
                self._release_if_done(self._own)
                raise SpoolFullError(error.strerror) from error
            self._pending[path.parent] += 1
            return spooled

    def remove(self, batch: SpooledBatch) -> None:
        """The batch has left the queue."""
        if not batch.unsent:
            batch.remove()
        with self._changing:
            self._pending[batch.path.parent] -= 1
            self._release_if_done(batch.path.parent)

    @contextmanager
    def _unless_unreadable(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, BlockingIOError):
            pass  # there is no spool, as a rule; or this folder's writer is alive, or has just removed it
        except OSError as error:
            logger.warning("cannot read the spool %s (%s): what it holds stays for later", folder, error.strerror)

    def _take_over(self, folder: Path) -> list[SpooledBatch]:
        self._locks[folder] = _lock(folder)
        try:
            paths = sorted(path for path in folder.iterdir() if path.suffix == ".batch")  # glob would hide an error
            found = [SpooledBatch(path, self._manifest, adopted=True) for path in paths]
            self._pending[folder] = len(found)
            return found
        finally:
            self._release_if_done(folder)

    def _release_if_done(self, folder: Path | None) -> None:
        """Unlock a folder that has nothing queued. Batches that were not sent stay, and so do damaged files."""
        if folder is None or self._pending[folder]:
            return
        del self._pending[folder]
        if folder == self._own:
            self._own = None
        with self._locks.pop(folder), suppress(OSError):
            paths = list(folder.iterdir())
            if all(path.suffix != ".batch" for path in paths):
                for path in paths:
                    if path.suffix != ".damaged":
                        path.unlink()
                folder.rmdir()
                self.folder.rmdir()

    def _own_folder(self) -> Path:
        if self._own is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
            hidden = self.folder / f".{name}"  # until it is locked, or another writer could take it over
            hidden.mkdir()
            lock = _lock(hidden)
            self._own = hidden.rename(self.folder / name)
            self._locks[self._own] = lock
        return self._own


def _lock(folder: Path) -> IO[bytes]:
    """The lock lasts until the file is closed or its process dies."""
    if sys.platform == "win32":
        raise OSError(0, "there is no spool on Windows")
    import fcntl

    file = (folder / "lock").open("ab", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    _lock_files.add(file)
    return file


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise FormatError(f"{path} is missing") from error
    except OSError as error:
        if error.errno in _PASSING:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        raise UnreadableError(f"cannot read {path} ({error.strerror}), so it stays for a later writer") from error


def _after_fork() -> None:
    """Or a worker that outlives its parent would keep the parent's spool from being sent."""
    for file in list(_lock_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
