"""S3 and its look-alikes, through boto3 and the standard AWS settings."""

import functools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from routelake.errors import InputError, StorageError
from routelake.lake.store.base import MissingObjectError, Store, StoredObject

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_ATTEMPTS = 4  # for what botocore does not retry: a body cut short, 409 on a conditional put, a partial delete
READ_TIMEOUT = 30  # seconds of silence, after which a new connection is likely to be quicker
_DELETE_BATCH = 1000
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"}
_CREDENTIALS_HINT = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class S3Store(Store):
    def __init__(self, path: str) -> None:
        self._bucket, _, prefix = path.partition("/")
        if not self._bucket:
            raise InputError(f"s3://{path} names no bucket")
        prefix = prefix.strip("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._path = f"{self._bucket}/{prefix}".rstrip("/")
        self.url = f"s3://{self._path}"
        # By process id: a forked child must use neither its parent's sockets nor a lock that was held at the fork.
        self._clients: dict[int, S3Client] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Store, (self._path,)

    @property
    def _client(self) -> "S3Client":
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            client = self._clients.get(pid)
            if client is None:
                client = self._clients[pid] = _new_client()
            return client

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        from botocore.exceptions import BotoCoreError, ClientError

        options: dict[str, Any] = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        attempt = 1
        with self._explained("read", key):
            while True:
                try:
                    body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, **options)["Body"]
                except ClientError as error:
                    if _code(error) == "InvalidRange":
                        return b""
                    raise
                try:
                    return body.read()
                except BotoCoreError:
                    if attempt == _ATTEMPTS:
                        raise
                    attempt += 1

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._explained("write", key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=bytes(data))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        from botocore.exceptions import ClientError

        attempt = 1
        with self._explained("write", key):
            while True:
                try:
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        return False
                    if _code(error) != "ConditionalRequestConflict" or attempt == _ATTEMPTS:
                        raise
                    time.sleep(0.1 * attempt)
                    attempt += 1

    def list_keys(self, folder: str, after: str = "") -> list[str]:
        pages = self._list(folder, **({"StartAfter": self._prefix + after} if after else {}))
        return sorted(item["Key"][len(self._prefix) :] for page in pages for item in page.get("Contents", ()))

    def list_objects(self, folder: str) -> list[StoredObject]:
        items = (item for page in self._list(folder) for item in page.get("Contents", ()))
        skip = len(self._prefix)
        return [StoredObject(item["Key"][skip:], item["Size"], item["LastModified"].timestamp()) for item in items]

    def list_names(self, folder: str, prefix: str = "") -> list[str]:
        # The prefix is applied here: given part of a name, SeaweedFS 4.18 loses all pages but the first.
        pages = self._list(folder, Delimiter="/")
        paths = [item["Prefix"][:-1] for page in pages for item in page.get("CommonPrefixes", ())]
        paths += [item["Key"] for page in pages for item in page.get("Contents", ())]
        names = (path[len(self._prefix + folder) :] for path in paths)
        return sorted(name for name in names if name.startswith(prefix))

    def delete(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _DELETE_BATCH):
            left = [self._prefix + key for key in keys[first : first + _DELETE_BATCH]]
            for attempt in range(1, _ATTEMPTS + 1):
                with self._explained("delete", keys[first]):
                    objects: Any = [{"Key": key} for key in left]
                    reply = self._client.delete_objects(Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True})
                # The call succeeds even if some keys fail.
                errors = [error for error in reply.get("Errors", ()) if error.get("Code") != "NoSuchKey"]
                if not errors:
                    break
                if attempt == _ATTEMPTS:
                    example = f"s3://{self._bucket}/{errors[0].get('Key')}"
                    raise StorageError(
                        f"cannot delete {len(errors)} objects, such as {example}: {errors[0].get('Code')}"
                    )
                left = [error["Key"] for error in errors]
                time.sleep(0.1 * attempt)

    def _list(self, folder: str, **options: Any) -> list[Any]:
        with self._explained("list", folder):
            paginator = self._client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + folder, **options))

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        failed = f"cannot {action} {self.locate(key)}"
        try:
            yield
        except ClientError as error:
            code = _code(error)
            if code == "NoSuchKey":
                raise MissingObjectError(f"{failed}: it does not exist") from error
            if code == "NoSuchBucket":
                cause = f"the bucket {self._bucket!r} does not exist at {self._client.meta.endpoint_url}"
            elif code in _BAD_CREDENTIALS:
                self._clients.pop(os.getpid(), None)  # the next call looks the credentials up again
                cause = f"the store refused the credentials ({code}); {_CREDENTIALS_HINT}"
            else:
                cause = f"the store answered {code}: {error.response.get('Error', {}).get('Message', '')}"
            raise StorageError(f"{failed}: {cause}") from error
        except NoCredentialsError as error:
            raise StorageError(f"{failed}: no credentials were found; {_CREDENTIALS_HINT}") from error
        except (BotoCoreError, ValueError) as error:  # a malformed endpoint is a ValueError
            raise StorageError(f"{failed}: {' '.join(str(error).split())}") from error


def _new_client() -> "S3Client":
    """From a new session, so that the settings and credentials are those of now."""
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    # Parsing S3's API description takes four fifths of the time to make a client, so sessions share the result.
    session.register_component("data_loader", _loader())
    config = Config(
        max_pool_connections=64, connect_timeout=10, read_timeout=READ_TIMEOUT, retries={"mode": "standard"}
    )
    return boto3.session.Session(botocore_session=session).client("s3", config=config)


@functools.cache
def _loader() -> Any:
    import botocore.session

    return botocore.session.get_session().get_component("data_loader")


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))
