"""A writer's marker: an empty file whose name has the number of the commit that the writer is at.

It is put before that commit. So a reader that has listed the markers knows every commit that can exist, wherever a
writer was killed.
"""

from contextlib import suppress

from routelake.errors import StorageError
from routelake.lake.format import commit, keys
from routelake.lake.format.commit import Kind
from routelake.lake.format.keys import RunKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import Store

_MOST_LEFT = 3  # old markers that could not be removed


class Markers:
    """Those of one writer id."""

    def __init__(self, store: Store, run_keys: RunKeys, writer: str) -> None:
        self._store, self._keys, self._writer = store, run_keys, writer
        self._put: list[str] = []  # and not removed since, oldest first
        self._may_remove = True

    def put(self, sequence: int) -> None:
        """A writer that may not delete would lengthen every reader's listing, so it tells them to list its folder."""
        self._may_remove &= len(self._put) <= _MOST_LEFT
        key = self._keys.marker(self._writer, sequence if self._may_remove else keys.ANY_SEQUENCE)
        if key not in self._put:
            self._store.put(key, b"")
            self._put.append(key)

    @property
    def has_old(self) -> bool:
        return self._may_remove and len(self._put) > 1

    def remove_old(self) -> None:
        with suppress(StorageError):  # readers go by the highest, and gc removes the others
            self._store.delete(self._put[:-1])
            del self._put[:-1]


def put_fence(store: Store, manifest: Manifest, writer: str, sequence: int) -> bool:
    """End a writer at this number, unless there is a file. False if there is."""
    if manifest.format_version > 1:
        store.put(manifest.keys.marker(writer, sequence), b"")
    data = commit.encode(writer, sequence, [{"kind": Kind.FENCE}], manifest.version)
    return store.put_if_absent(manifest.keys.commit(writer, sequence), data)
