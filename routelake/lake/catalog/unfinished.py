"""Files that show before their bytes do, as on HDFS. Such a file's put has not returned, so it does not count yet."""

from collections.abc import Iterable
from contextlib import suppress

from routelake.lake.format import parquet
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.store.s3 import S3Store


def is_unfinished(store: Store, data: bytes) -> bool:
    """Of a Parquet file. S3 never shows part of an object, so that is damage, but a mount may put it empty first."""
    return not data or (not isinstance(store, S3Store) and parquet.lacks_its_end(data))


def unfinished_heads(store: Store, run_keys: RunKeys, numbers: Iterable[int]) -> list[int]:
    """Those of these checkpoints whose head is there, but not whole."""
    found = []
    for number in numbers:
        with suppress(MissingObjectError):
            if is_unfinished(store, store.get(run_keys.checkpoint(number))):
                found.append(number)
    return found


def exists(store: Store, key: str) -> bool:
    """For the empty files that say what became of a put."""
    try:
        store.get(key)
    except MissingObjectError:
        return False
    return True
