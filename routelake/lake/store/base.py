"""What the lake needs from a store."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from routelake import validation
from routelake.errors import StorageError


class MissingObjectError(StorageError):
    """The store works, and has no such key."""


class UnsupportedError(StorageError):
    """The store understood a call, and does not offer it."""


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    modified: float  # seconds since 1970, by the store's clock


class Store(ABC):
    """Keys are relative to the lake. Every method is safe in threads, raises StorageError, and survives a pickle."""

    url: str
    hot_tier: str | None = None  # the URL of the cache in front of it
    _conditions: Sequence[str] = ("create",)  # the ways to ask this kind of store not to overwrite
    _condition: str | None = None  # the one that it has been seen to obey

    @abstractmethod
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        """The object, or its bytes from span[0] up to span[1]; fewer where the object ends earlier."""

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None: ...

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Create the object whole. False if the key was taken, which a retry of this very call may have done.

        Some stores accept the condition and overwrite all the same, so the first call tries it on a key of its own.
        That lies no deeper than AREA/RUN/: a writer's folder that came and went would look like a lost writer's.
        """
        if condition := self.working_condition("".join(f"{name}/" for name in key.split("/")[:-1][:2])):
            return self._create(key, data, condition)
        if not validation.switch("ROUTELAKE_UNCONDITIONAL_PUTS", False):
            raise UnsupportedError(
                f"{self.url} has no conditional put (If-None-Match), so one process could overwrite another's commit; "
                "run `routelake check` on it, or accept that with ROUTELAKE_UNCONDITIONAL_PUTS=1"
            )
        self._conditions = ()
        try:
            self.get(key)
        except MissingObjectError:
            self.put(key, data)
            return True
        return False

    def working_condition(self, folder: str) -> str | None:
        """The way in which this store refuses to overwrite, if it has one. It is tried out in `folder`, once."""
        if self._condition is None:
            self._condition = next((each for each in self._conditions if self._obeys(each, folder)), None)
        return self._condition

    def _obeys(self, condition: str, folder: str) -> bool:
        key = folder + temporary_name()
        try:
            self._create(key, b"first", condition)
            obeyed = not self._create(key, b"second", condition)
        except UnsupportedError:
            self.put(key, b"")  # it raises too if the fault is not the condition's
            obeyed = False
        with suppress(StorageError):  # a writer need not be allowed to delete; gc removes what stays
            self.delete([key])
        return obeyed

    @abstractmethod
    def _create(self, key: str, data: bytes, condition: str) -> bool: ...

    @abstractmethod
    def list_keys(self, folder: str, after: str = "") -> list[str]:
        """The keys at any depth under `folder`, which ends in a slash, that sort after `after`, in order."""

    @abstractmethod
    def list_objects(self, folder: str) -> list[StoredObject]:
        """All objects at any depth under `folder`."""

    @abstractmethod
    def list_names(self, folder: str, prefix: str = "") -> list[str]:
        """The files and folders directly under `folder` whose names begin with `prefix`, in order."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove the objects. One that is not there is no error."""

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"

    def another_client(self) -> "Store":
        """For `check`: the same store, whose calls do not wait for this one's, as another process's would not."""
        return self

    def remove_folder(self, folder: str) -> None:
        """For `check`: remove a folder that no other process writes to, with all in it."""
        self.delete(self.list_keys(folder))


def temporary_name() -> str:
    return f".routelake-{uuid.uuid4().hex}.tmp"


def is_temporary(key: str) -> bool:
    """Whether this is what a killed write leaves."""
    return re.fullmatch(r"\.routelake-[0-9a-f]{32}\.tmp", key.rpartition("/")[2]) is not None
