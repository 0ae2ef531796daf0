"""Batches on the local disk, for while the store is down or slow.

Each writer has a folder, which it holds a lock on. The next writer of the same run takes over any folder whose lock is
free. NNN.batch is a batch as a commit file and a token file. NNN.commit is the commit that may already have been put
for it, which is what keeps it from being stored twice.
"""

import errno
import hashlib
import logging
import os
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import IO

from routelake.errors import FormatError, StorageError
from routelake.lake.format import checksum, commit, parquet, token_file
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.segment import Segment, SegmentInfo
from routelake.lake.store import Store
from routelake.lake.store.files import write_file
from routelake.lake.write.committer import Batch, Prepared

logger = logging.getLogger("routelake")


def default_folder() -> Path:
    if chosen := os.environ.get("ROUTELAKE_SPOOL"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "routelake" / "spool"
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir()) / "routelake-spool"


class SpoolFullError(Exception):
    pass


class SpooledBatch:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.size = path.stat().st_size
        self._note = path.with_suffix(".commit")
        self._shape = manifest.shape

    def load(self) -> Batch:
        """Raises FormatError if the file is damaged or gone."""
        location = str(self.path)
        with parquet.damage_named(location):
            try:
                data = self.path.read_bytes()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the file's: try again
                    raise StorageError(f"cannot read {location}: {error.strerror}") from error
                raise
        split = 8 + int.from_bytes(data[:8], "little")
        entries = commit.decode("", 0, data[8:split], location).entries
        tokens = token_file.decode(data[split:], self._shape, location)
        batch = Batch(
            entries=of_kind(entries, Kind.ANNOTATION).select(["kind", "request_id", "annotations"]).to_pylist()
        )
        first = 0
        for row in of_kind(entries, Kind.SEGMENT).select([part.name for part in fields(SegmentInfo)]).to_pylist():
            missing = tuple((hole["start"], hole["stop"]) for hole in row["missing"])
            info = SegmentInfo(**row | {"missing": missing, "labels": tuple(row["labels"])})
            own = tokens[first : first + info.stop - info.start]
            rows = PackedRows(own.words[:, : info.num_rows], own.valid[: info.num_rows])
            batch.segments.append(Segment(info, own.token_id, own.logprob, own.policy_version, rows))
            first += info.stop - info.start
        return batch

    def prepared(self) -> Prepared | None:
        """The commit that was noted, unless the note is damaged: to store twice is better than to store that."""
        with suppress(OSError, FormatError, IndexError):
            data = self._note.read_bytes()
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
        with suppress(OSError):
            self.path.rename(self.path.with_suffix(".damaged"))


class Spool:
    def __init__(self, folder: Path, store: Store, manifest: Manifest) -> None:
        lake = hashlib.sha256(store.url.encode()).hexdigest()[:16]
        self.folder = folder.expanduser().absolute() / f"{lake}-{manifest.uid}"
        self._manifest = manifest
        self._own: Path | None = None
        self._locks: dict[Path, IO[bytes]] = {}
        self._count = 0

    def adopt(self) -> list[SpooledBatch]:
        """The batches that this run's earlier writers on this machine left behind, oldest first."""
        batches = []
        with suppress(OSError):  # there is no spool, as a rule
            for folder in sorted(self.folder.iterdir()):
                with suppress(OSError):  # its writer is alive, or has just removed it
                    if not folder.name.startswith("."):
                        self._locks[folder] = _lock(folder)
                        batches += [SpooledBatch(path, self._manifest) for path in sorted(folder.glob("*.batch"))]
        return batches

    def write(self, batch: Batch, prepared: Prepared | None, room: int) -> SpooledBatch:
        entries = [vars(segment.info) | {"kind": Kind.SEGMENT} for segment in batch.segments] + batch.entries
        head = commit.encode("", 0, entries)
        tokens = checksum.added(bytes(token_file.encode(batch.segments, self._manifest.shape)[0]))
        data = len(head).to_bytes(8, "little") + head + tokens
        if len(data) > room:
            raise SpoolFullError("it has reached spool_bytes")
        try:
            self._count += 1
            path = self._own_folder() / f"{self._count:010d}.batch"
            if prepared:
                write_file(path.with_suffix(".commit"), prepared.data)
            write_file(path, data)
            return SpooledBatch(path, self._manifest)
        except OSError as error:
            raise SpoolFullError(error.strerror) from error

    def release(self) -> None:
        """Remove the folders, which hold no batch any more. Damaged files stay."""
        for folder, lock in self._locks.items():
            with lock, suppress(OSError):
                for path in sorted(folder.iterdir()):  # a batch before its note
                    if path.suffix != ".damaged":
                        path.unlink()
                folder.rmdir()
                self.folder.rmdir()
        self._locks, self._own = {}, None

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

    file = (folder / "lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file
