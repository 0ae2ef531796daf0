"""Folders, and every other store that fsspec knows."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import fsspec
import fsspec.asyn
from fsspec.implementations.arrow import ArrowFSWrapper

from routelake.errors import InputError, StorageError
from routelake.lake.store.base import MissingObjectError, Store, StoredObject, is_temporary, temporary_name
from routelake.lake.threads import PerProcess, new_lock

__all__ = ["FolderStore", "FsspecStore", "is_temporary", "write_file"]

# fsspec shares one instance of a file system, and the synchronous ones (memory, FTP) are not safe in threads.
_ONE_AT_A_TIME = PerProcess(new_lock)

if hasattr(os, "register_at_fork"):  # older releases of fsspec leave it to us, and would wait for the parent's loop
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class FsspecStore(Store):
    def __init__(self, url: str) -> None:
        try:
            filesystem, root = fsspec.core.url_to_fs(url)
        except (ValueError, ImportError) as error:
            raise InputError(f"cannot open {url}: {error}") from error
        except OSError as error:
            raise StorageError(f"cannot open {url}: {error}") from error
        self._root: str = root.rstrip("/")
        self.url = url.rstrip("/")
        self._filesystems = {os.getpid(): filesystem}
        self._takes_turns = not filesystem.async_impl
        self._cut_short: set[str] = set()  # paths whose creation failed, and may have left part of a file

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_filesystems": {0: self._fs}}

    @property
    def _fs(self) -> Any:
        """Each process has its own, since its connections and its event loop do not survive a fork."""
        if (pid := os.getpid()) not in self._filesystems:
            self._filesystems[pid] = copy.deepcopy(next(iter(self._filesystems.values())))  # made anew, as by a pickle
        return self._filesystems[pid]

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        start, end = span or (None, None)
        with self._explained("read", key):
            # fsspec's HDFS fails on a range from 0, for which it opens a stream and then seeks in it.
            options = {"seekable": True} if span and isinstance(self._fs, ArrowFSWrapper) else {}
            return bytes(self._fs.cat_file(self._path(key), start=start, end=end, **options))

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._explained("write", key):
            self._write(self._path(key), data, replace=True)

    def _create(self, key: str, data: bytes, condition: str) -> bool:
        with self._explained("write", key):
            return self._write(self._path(key), data, replace=False)

    def list_keys(self, folder: str, after: str = "") -> list[str]:
        keys = []
        for name, is_folder in self._children(folder):
            keys += self.list_keys(f"{folder}{name}/", after) if is_folder else [folder + name]
        return sorted(key for key in keys if key > after)

    def list_objects(self, folder: str) -> list[StoredObject]:
        objects = []
        for key in self.list_keys(folder):
            with suppress(MissingObjectError), self._explained("list", key):
                objects.append(StoredObject(key, self._fs.size(self._path(key)), self._modified(self._path(key))))
        return objects

    def list_names(self, folder: str, prefix: str = "") -> list[str]:
        return sorted(name for name, _ in self._children(folder) if name.startswith(prefix))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingObjectError), self._explained("delete", key):
                self._remove(self._path(key))

    def another_client(self) -> Store:
        other = copy.copy(self)
        if "memory" not in self._fs.protocol:  # which no other process can reach
            own = type(self._fs)(*self._fs.storage_args, **self._fs.storage_options, skip_instance_cache=True)
            other._filesystems, other._takes_turns = {os.getpid(): own}, False
        return other

    def remove_folder(self, folder: str) -> None:
        super().remove_folder(folder)
        with suppress(StorageError), self._explained("delete", folder):  # the empty folders, where there are such
            self._fs.rm(self._path(folder), recursive=True)

    def _modified(self, path: str) -> float:
        return float(self._fs.modified(path).timestamp())

    def _remove(self, path: str) -> None:
        self._fs.rm_file(path)

    def _children(self, folder: str) -> list[tuple[str, bool]]:
        # Not fsspec's `find`, which takes a folder that it may not read for an empty one.
        path = self._path(folder).rstrip("/")
        with self._explained("list", folder):
            try:
                self._fs.invalidate_cache(path)
                entries = self._fs.ls(path, detail=True)
            except FileNotFoundError:
                return []
        names = ((entry["name"].rstrip("/"), entry["type"] == "directory") for entry in entries)
        return [(name.rsplit("/", 1)[-1], is_folder) for name, is_folder in names if name != path]

    def _write(self, path: str, data: bytes | memoryview, replace: bool) -> bool:
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        if not self._fs.async_impl and type(self._fs).mv is not fsspec.AbstractFileSystem.mv:  # it can rename
            return self._write_and_rename(path, bytes(data), replace)
        try:
            self._fs.pipe_file(path, bytes(data), mode="overwrite" if replace else "create")
        except FileExistsError:
            return path in self._cut_short and self._complete(path, bytes(data))
        except Exception:
            if not replace:
                self._cut_short.add(path)
            raise
        return True

    def _write_and_rename(self, path: str, data: bytes, replace: bool) -> bool:
        """On HDFS, SFTP and their like a file shows as soon as it is opened, so it gets its name only when whole."""
        temporary = f"{path.rpartition('/')[0]}/{temporary_name()}"
        try:
            self._fs.pipe_file(temporary, data)
            if self._fs.exists(path):
                if not replace:
                    return False
                self._fs.rm_file(path)
            self._fs.mv(temporary, path)
            if not self._fs.exists(temporary):
                return True
            if replace or not self._fs.exists(path):  # WebHDFS reports no error
                raise OSError("the store did not rename the file")
            return False
        finally:
            with suppress(Exception):  # gc removes what stays
                if self._fs.exists(temporary):
                    self._fs.rm_file(temporary)

    def _complete(self, path: str, data: bytes) -> bool:
        """Finish a file that our own failed attempt began."""
        stored = bytes(self._fs.cat_file(path))
        begun = len(stored) < len(data) and data.startswith(stored)
        if begun:
            self._fs.pipe_file(path, data, mode="overwrite")
        return begun

    def _path(self, key: str) -> str:
        if ".." in key.split("/"):
            raise ValueError("the key leaves the lake")
        return f"{self._root}/{key}"

    def _guard(self) -> AbstractContextManager[Any]:
        return _ONE_AT_A_TIME() if self._takes_turns else nullcontext()

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            with self._guard():
                yield
        except FileNotFoundError as error:
            raise MissingObjectError(f"cannot {action} {self.locate(key)}: it does not exist") from error
        except Exception as error:  # each back end has exceptions of its own
            cause = getattr(error, "strerror", None) or error
            raise StorageError(f"cannot {action} {self.locate(key)}: {cause}") from error


class FolderStore(FsspecStore):
    """fsspec's local writes are neither atomic nor durable, so it writes for itself."""

    def __init__(self, folder: str) -> None:
        self._filesystems = {os.getpid(): fsspec.filesystem("file")}
        self._takes_turns = False
        self._condition = "create"  # `write_file` sees to it
        self._root = self.url = Path(folder).expanduser().absolute().as_posix()

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        # Most reads are small, and fsspec's own set-up would be most of their time.
        with self._explained("read", key), open(self._path(key), "rb") as file:
            if span is None:
                return file.read()
            file.seek(span[0])
            return file.read(span[1] - span[0])

    def _children(self, folder: str) -> list[tuple[str, bool]]:
        # fsspec's `ls` stats every file, which makes a poll slow, and fails where a temporary file has just gone.
        with self._explained("list", folder), suppress(FileNotFoundError), os.scandir(self._path(folder)) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]
        return []

    def _write(self, path: str, data: bytes | memoryview, replace: bool) -> bool:
        try:
            return write_file(Path(path), data, replace)
        except FileNotFoundError:  # gc has just removed the folder, which was empty
            return write_file(Path(path), data, replace)

    def _remove(self, path: str) -> None:
        os.unlink(path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(path))


def write_file(path: Path, data: bytes | memoryview | list[bytes | memoryview], replace: bool = True) -> bool:
    """The file appears whole, and is on the disk when this returns. False if it exists and may not be replaced."""
    _make_folder(path.parent)
    temporary = path.with_name(temporary_name())
    try:
        with temporary.open("wb") as file:
            file.writelines(data if isinstance(data, list) else [data])
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary.replace(path)
        elif not _link(temporary, path):
            return False
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)
    return True


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:
        if os.path.exists(target):
            return False
        source.replace(target)  # a mount without hard links
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some mounts cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
