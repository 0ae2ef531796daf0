"""Which runs a lake has: finding and reading their manifests."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from routelake.errors import FormatError, NotFoundError, StorageError
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest, lacks_its_end
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map

_CREATOR_SECONDS = 2  # for which another process may still be putting a manifest


def run_folders(store: Store) -> list[str]:
    """Those of deleted runs too."""
    return store.list_names(keys.RUNS, "run=")


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """The manifest in a run's folder, if there is one. One that its creator has not finished does not count."""
    key = keys.manifest(folder)
    try:
        data = store.get(key)
    except MissingObjectError:
        return None
    if lacks_its_end(data) and not _has_commits(store, folder):
        return None
    found = Manifest.decode(data, store.locate(key))
    if found.keys.folder.lower() != folder.lower():  # some file systems ignore the case
        raise FormatError(
            f"{store.locate(key)} names another run, {found.name!r}: it is damaged, or its folder was renamed"
        )
    return found


def read_manifest_and_names(store: Store, folder: str) -> tuple[Manifest | None, list[str]]:
    """In one round trip. The names are those at the top of the run's commits, or none if they cannot be listed."""

    def list_names() -> list[str]:
        with suppress(StorageError):
            return store.list_names(f"commits/{folder}/")
        return []

    calls: list[Callable[[], Any]] = [partial(read_manifest, store, folder), list_names]
    manifest, names = parallel_map(operator.call, calls)
    return manifest, names


def create_manifest(store: Store, wanted: Manifest) -> Manifest | None:
    """Put it, unless the run has one, and return the one that it has then."""
    folder, key = wanted.keys.folder, wanted.keys.manifest
    # Read back whatever the put says: another process may have won, or only the reply was lost.
    if not store.put_if_absent(key, wanted.encode()):
        from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed  # slow to import

        patiently = Retrying(
            retry=retry_if_result(lambda found: found is None),
            stop=stop_after_delay(_CREATOR_SECONDS),
            wait=wait_fixed(0.1),
        )
        with suppress(RetryError):
            return patiently(read_manifest, store, folder)
        store.put(key, wanted.encode())  # its creator died. One that was only slow is refused at its first commit.
    return read_manifest(store, folder)


def current_manifest(store: Store, opened: Manifest) -> Manifest:
    """That of a run which was opened earlier, and may have been upgraded or deleted since."""
    current = read_manifest(store, opened.keys.folder)
    if current is None or current.uid != opened.uid:
        raise NotFoundError(f"run {opened.name!r} is no longer in {store.url}")
    return opened if current.format_version == opened.format_version else current


def _has_commits(store: Store, folder: str) -> bool:
    """Other than those of deleted runs of the same name."""
    names = store.list_names(f"commits/{folder}/")
    uids = {name.partition("-")[0] for name in names if keys.is_writer(name)}
    return bool(uids.difference(map(keys.parse_tombstone, names)))
