"""What the lake needs from a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from routelake.errors import StorageError


class MissingObjectError(StorageError):
    """The store works, and has no such key."""


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    modified: float  # seconds since 1970, by the store's clock


class Store(ABC):
    """Keys are relative to the lake. Every method is safe in threads, raises StorageError, and survives a pickle."""

    url: str

    @abstractmethod
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        """The object, or its bytes from span[0] up to span[1]; fewer where the object ends earlier."""

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Create the object whole. False if the key was taken, which a retry of this very call may have done."""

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
