"""S3 and its look-alikes, through boto3 and the standard AWS settings."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import tenacity

from routelake.errors import InputError, StorageError
from routelake.lake.store.base import MissingObjectError, Store, StoredObject, UnsupportedError
from routelake.lake.store.s3_client import CONDITIONS, shared_client
from routelake.lake.threads import parallel_map

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Result = TypeVar("Result")

READ_TIMEOUT = 30  # seconds of silence, after which a new connection is likely to be quicker
_DELETE_BATCH = 1000
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"}
# A 400 with any other code is how stores refuse what they do not offer.
_NOT_THE_CALLS_FAULT = {
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "InvalidBucketName",
    "InvalidRegionName",
    "AuthorizationHeaderMalformed",
}
_CREDENTIALS_HINT = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class _PassingError(StorageError):
    """What botocore does not retry: a body cut short, two puts to one key at once, a delete that left some keys."""


# Together the pauses are over a second, which is how often GCS and R2 let one key be written.
_retried = tenacity.retry(
    retry=tenacity.retry_if_exception_type(_PassingError),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(0.1, exp_base=3),
    reraise=True,
)


class S3Store(Store):
    _conditions: Sequence[str] = tuple(CONDITIONS)

    def __init__(self, path: str) -> None:
        self._bucket, _, prefix = path.partition("/")
        if not self._bucket:
            raise InputError(f"s3://{path} names no bucket")
        prefix = prefix.strip("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._path = f"{self._bucket}/{prefix}".rstrip("/")
        self.url = f"s3://{self._path}"
        self._clients: dict[int, S3Client] = {}  # by process id, since a fork must not use its parent's sockets
        self._refused: S3Client | None = None  # the last whose credentials were no good
        # Calls that this store has refused. S3 Express, whose buckets are named so, lists in no order.
        self._lacks = {"StartAfter"} if self._bucket.endswith(("--x-s3", "--xa-s3")) else set()
        self._page_size: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Store, (self._path,), {"_condition": self._condition, "hot_tier": self.hot_tier}

    @property
    def _client(self) -> "S3Client":
        client = self._clients.get(os.getpid())
        if client is None:
            client = self._clients[os.getpid()] = shared_client(READ_TIMEOUT, self._refused)
        return client

    @_retried
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes:
        from botocore.exceptions import BotoCoreError, ClientError

        options: dict[str, Any] = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        with self._explained("read", key):
            try:
                reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, **options)
            except ClientError as error:
                if _code(error) == "InvalidRange":
                    return b""
                raise
        try:
            data = reply["Body"].read()
        except BotoCoreError as error:
            raise _PassingError(f"cannot read {self.locate(key)}: {error}") from error
        # OSS answers a range that passes the end with the whole object.
        return data[span[0] : span[1]] if span and reply["ResponseMetadata"]["HTTPStatusCode"] != 206 else data

    @_retried
    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._explained("write", key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=pa.BufferReader(data))

    @_retried
    def _create(self, key: str, data: bytes, condition: str) -> bool:
        from botocore.exceptions import ClientError

        options: dict[str, Any] = {"Condition": condition}
        with self._explained("write", key):
            try:
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, **options)
            except ClientError as error:
                if _status(error) == 412 or _code(error) == "FileAlreadyExists":
                    return False
                if _status(error) in (401, 403) and "goog" in condition:  # no other store knows Google's signature
                    raise UnsupportedError(f"cannot write {self.locate(key)}: {error}") from error
                raise
        return True

    def list_keys(self, folder: str, after: str = "") -> list[str]:
        def from_after() -> list[Any]:
            return self._list(folder, StartAfter=self._prefix + after)

        pages = self._preferably("StartAfter", from_after, lambda: self._list(folder)) if after else self._list(folder)
        keys = (item["Key"][len(self._prefix) :] for page in pages for item in page.get("Contents", ()))
        return sorted(key for key in keys if key > after)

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
            left = list(keys[first : first + _DELETE_BATCH])
            self._preferably("DeleteObjects", partial(self._delete_batch, left), partial(self._delete_each, left))

    def another_client(self) -> Store:
        other = copy.copy(self)
        other._page_size = 2  # so that `check` reads several pages
        return other

    @_retried
    def _delete_batch(self, left: list[str]) -> None:
        """The call succeeds even if some keys fail. They stay in `left`."""
        with self._explained("delete", left[0]):
            objects: Any = [{"Key": self._prefix + key} for key in left]
            reply = self._client.delete_objects(Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True})
        if errors := [error for error in reply.get("Errors", ()) if error.get("Code") != "NoSuchKey"]:
            left[:] = [error["Key"].removeprefix(self._prefix) for error in errors]
            example = f"{self.locate(left[0])}: {errors[0].get('Code')}"
            raise _PassingError(f"cannot delete {len(errors)} objects, such as {example}")

    def _delete_each(self, keys: list[str]) -> None:
        @_retried
        def delete(key: str) -> None:
            with suppress(MissingObjectError), self._explained("delete", key):
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

        parallel_map(delete, keys)

    def _preferably(self, feature: str, with_it: Callable[[], Result], without: Callable[[], Result]) -> Result:
        if feature not in self._lacks:
            with suppress(UnsupportedError):
                return with_it()
        result = without()
        self._lacks.add(feature)
        return result

    def _list(self, folder: str, **options: Any) -> list[Any]:
        if self._page_size:
            options["MaxKeys"] = self._page_size
        with self._explained("list", folder):
            paginator = self._client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + folder, **options))

    def _look_up_credentials_again(self) -> None:
        self._refused = self._clients.pop(os.getpid(), self._refused)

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
                self._look_up_credentials_again()
                cause = f"the store refused the credentials ({code}); {_CREDENTIALS_HINT}"
            else:
                cause = f"the store answered {code}: {error.response.get('Error', {}).get('Message', '')}"
                if code == "ConditionalRequestConflict" or _status(error) == 429:
                    raise _PassingError(f"{failed}: {cause}") from error
                if _status(error) in (405, 501) or (_status(error) == 400 and code not in _NOT_THE_CALLS_FAULT):
                    raise UnsupportedError(f"{failed}: {cause}") from error
            raise StorageError(f"{failed}: {cause}") from error
        except NoCredentialsError as error:
            self._look_up_credentials_again()
            raise StorageError(f"{failed}: no credentials were found; {_CREDENTIALS_HINT}") from error
        except (BotoCoreError, ValueError) as error:  # a malformed endpoint is a ValueError
            raise StorageError(f"{failed}: {' '.join(str(error).split())}") from error


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))
