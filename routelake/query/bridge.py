"""The file system through which DuckDB reads a snapshot.

DuckDB sees only the snapshot's live files, under names that we number. So no text of a user's reaches a glob or a
query, no extension has to be downloaded, and S3 is configured in one place.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import fsspec

from routelake.lake.errors import FormatError
from routelake.lake.store import Store
from routelake.lake.token_file import TokenFile

PROTOCOL = "routelake"
_NEVER_MODIFIED = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class _Source:
    size: int
    read: Callable[[int, int], bytes]


def _in_memory(data: bytes) -> _Source:
    return _Source(len(data), lambda start, stop: data[start:stop])


class _Handle:
    """DuckDB's threads share a handle and each seeks before it reads, so each has a position of its own."""

    def __init__(self, source: _Source) -> None:
        self._source = source
        self._positions: dict[int, int] = {}

    def seek(self, position: int) -> None:
        self._positions[threading.get_ident()] = position

    def tell(self) -> int:
        return self._positions.get(threading.get_ident(), 0)

    def read(self, size: int) -> bytes:
        start = self.tell()
        stop = min(start + size, self._source.size)
        self.seek(stop)
        return self._source.read(start, stop) if start < stop else b""

    def close(self) -> None:
        pass


class Bridge(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Folders of Parquet files. `routelake://FOLDER/*` lists one, each file with a `file_id` partition."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._folders: dict[str, list[str]] = {}
        self._files: dict[str, Callable[[], _Source]] = {}
        # DuckDB asks for a file's size and opens it in separate calls, and a small file is fetched whole for both.
        self._source = lru_cache(256)(lambda path: self._files[path]())

    def add_folder(self, folder: str, empty_file: bytes) -> str:
        """Return the folder's glob. DuckDB takes the columns from `empty_file`, so planning a query fetches nothing."""
        self._folders[f"{PROTOCOL}://{folder}/*"] = []
        self._add(folder, lambda: _in_memory(empty_file))
        return f"{PROTOCOL}://{folder}/*"

    def add_small_file(self, folder: str, fetch: Callable[[], bytes]) -> int:
        return self._add(folder, lambda: _in_memory(fetch()))

    def add_token_file(self, folder: str, store: Store, file: TokenFile) -> int:
        def read(start: int, stop: int) -> bytes:
            data = store.get(file.file, (start, stop))
            if len(data) != stop - start:
                raise FormatError(f"{store.locate(file.file)} is damaged: it is cut short")
            return data

        return self._add(folder, lambda: _Source(file.file_size, read))

    def _add(self, folder: str, source: Callable[[], _Source]) -> int:
        file_id = len(self._files)
        path = f"{PROTOCOL}://{folder}/file_id={file_id}/data.parquet"
        self._files[path] = source
        self._folders[f"{PROTOCOL}://{folder}/*"].append(path)
        return file_id

    def _find(self, path: str) -> _Source:
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._source(path)

    def glob(self, path: str, *args: Any, **kwargs: Any) -> list[str]:
        return self._folders.get(path, [path] if path in self._files else [])

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._find(path).size}

    def modified(self, path: str) -> datetime:
        return _NEVER_MODIFIED

    def open(self, path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> _Handle:
        if mode != "rb":
            raise PermissionError("a lake is read-only through SQL")
        return _Handle(self._find(path))
