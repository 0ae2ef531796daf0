"""The file system through which DuckDB reads a snapshot.

DuckDB sees only the snapshot's live files, under names that we make. So no text of a user's reaches a glob or a
query, no extension has to be downloaded, and S3 is configured in one place.
"""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import fsspec

PROTOCOL = "routelake"
_NEVER_MODIFIED = datetime(2000, 1, 1, tzinfo=UTC)
_FOOTER_GUESS = 256 << 10  # at most


@dataclass(frozen=True)
class Source:
    size: int
    read: Callable[[int, int], bytes]


Listing = Mapping[str, Callable[[], Source]]  # by Hive partition, as in "file_id=3"


def in_memory(data: bytes | memoryview) -> Source:
    return Source(len(data), lambda start, stop: bytes(data[start:stop]))


def footer_apart(body: Source, footer: bytes) -> Source:
    """A Parquet file of which `body` is read only for its values.

    DuckDB finds a footer by reading a guess at its length. Zeros before it, which no reader looks at, take the excess.
    """
    footer_start = body.size + _FOOTER_GUESS

    def read(start: int, stop: int) -> bytes:
        if stop <= body.size:
            return body.read(start, stop)
        values = body.read(start, body.size) if start < body.size else b""
        end = footer[max(start - footer_start, 0) : stop - footer_start] if stop > footer_start else b""
        return values.ljust(stop - start - len(end), b"\0") + end

    return Source(footer_start + len(footer), read)


def run_partition(run: str) -> str:
    """Every byte is escaped, and DuckDB decodes them, so a filter on `run` leaves out the other runs' files."""
    return "run=" + "".join(f"%{byte:02X}" for byte in run.encode())


class _Handle:
    """DuckDB's threads share a handle and each seeks before it reads, so each has a position of its own."""

    def __init__(self, source: Source) -> None:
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
    """Folders of Parquet files. `routelake://FOLDER/*` lists one, whenever a query that needs it is planned."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self, folders: Mapping[str, Callable[[], Listing]], kept: object) -> None:
        """Each listing begins with an empty file. DuckDB takes the columns from it, so planning fetches nothing.

        DuckDB remembers a path's footer, so a folder that gives another listing gets other paths.
        The database owns its file system, so `kept` lives as long as it does.
        """
        super().__init__()
        self._kept = kept
        self._folders = {f"{PROTOCOL}://{folder}/*": listing for folder, listing in folders.items()}
        self._listed: dict[str, tuple[Listing, list[str]]] = {}
        self._files: dict[str, Callable[[], Source]] = {}
        self._numbers = itertools.count()

    def _find(self, path: str) -> Source:
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._files[path]()

    def glob(self, path: str, *args: Any, **kwargs: Any) -> list[str]:
        if path not in self._folders:
            return [path] if path in self._files else []
        listing = self._folders[path]()
        known, paths = self._listed.get(path, (None, []))
        if listing is not known:
            number = next(self._numbers)
            files = {f"{path[:-1]}{partition}/{number}.parquet": file for partition, file in listing.items()}
            self._files.update(files)
            self._listed[path] = listing, (paths := list(files))
        return paths

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._find(path).size}

    def modified(self, path: str) -> datetime:
        return _NEVER_MODIFIED

    def open(self, path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> _Handle:
        if mode != "rb":
            raise PermissionError("a lake is read-only through SQL")
        return _Handle(self._find(path))
