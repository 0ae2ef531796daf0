"""The work that a list of paths stands for: files of replies, and FastDeploy's requests."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from routelake.errors import InputError
from routelake.ingest.files.fastdeploy_store import LAYER_FILE, SUFFIX

_REPLY_FILE = re.compile(r".*\.(json|jsonl|ndjson|sse)(\.gz)?", re.IGNORECASE | re.DOTALL)
_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # as a Path leaves it


@dataclass(frozen=True)
class Item:
    """A file of JSON replies; or, with `tensors`, one FastDeploy request: a fused file or a folder of layers."""

    path: Path
    size: int  # in bytes
    tensors: bool = False


@dataclass(frozen=True)
class Listing:
    items: tuple[Item, ...]
    ignored: tuple[Path, ...]  # files in a folder, of no kind that we read


def list_items(paths: Iterable[str | os.PathLike[str]]) -> Listing:
    """A file is taken whatever its name. A folder is searched, past hidden names, for the names that we know."""
    items: dict[Path, Item] = {}
    ignored: list[Path] = []
    for path in map(Path, paths):
        check_local("a path to ingest", path)
        try:
            files = list(_walk(path, set())) if path.is_dir() else [path]
            known = [
                file for file in files if file is path or file.suffix == SUFFIX or _REPLY_FILE.fullmatch(file.name)
            ]
            if not known:
                raise InputError(f"{path} holds no .json, .jsonl, .ndjson, .sse (also as .gz) or .pdtensor files")
            ignored += sorted(set(files) - set(known))
            for file in known:
                owner = file.parent if LAYER_FILE.fullmatch(file.name) else file
                size = file.stat().st_size if file is path or file.exists() else 0  # a broken link fails when read
                so_far = items[owner].size if owner in items and owner is not file else 0
                items[owner] = Item(owner, so_far + size, file.suffix == SUFFIX)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    return Listing(tuple(items.values()), tuple(ignored))


def check_local(name: str, path: Path) -> None:
    if _URL.match(str(path)):
        raise InputError(f"{name} must be a local file or folder, not a URL: {str(path).replace(':/', '://', 1)}")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """In natural order, so that step_2 comes before step_10."""
    if folder.resolve() not in visited:  # links may form a loop
        visited.add(folder.resolve())
        for path in sorted(folder.iterdir(), key=_natural):
            if not path.name.startswith("."):
                yield from _walk(path, visited) if path.is_dir() else [path]


def _natural(path: Path) -> list[str | int]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", path.name))]
