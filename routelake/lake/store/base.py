"""What the lake needs from a store."""

from abc import ABC, abstractmethod

from routelake.lake.errors import StorageError


class MissingObjectError(StorageError):
    """The store works, and has no such key."""


class Store(ABC):
    """Keys are relative to the lake. Every method is safe in threads, raises StorageError, and survives a pickle."""

    url: str

    @abstractmethod
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        """The object, or its bytes from span[0] up to span[1]; fewer where the object ends earlier."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Create the object whole. False if the key was taken, which a retry of this very call may have done."""

    @abstractmethod
    def list_keys(self, folder: str, after: str = "") -> list[str]:
        """The keys at any depth under `folder`, which ends in a slash, that sort after `after`, in order."""

    @abstractmethod
    def list_folders(self, folder: str) -> list[str]:
        """The names of the folders directly under `folder`, in order."""

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"
