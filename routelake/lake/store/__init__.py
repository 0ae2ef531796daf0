"""The stores that a lake can live on."""

import importlib.util
import os

from routelake.errors import InputError, MissingExtraError
from routelake.lake.store.base import MissingObjectError, Store, StoredObject
from routelake.lake.store.files import FolderStore, FsspecStore
from routelake.lake.store.hot_address import HotAddress
from routelake.lake.store.s3 import S3Store

__all__ = ["MissingObjectError", "Store", "StoredObject", "open_store"]


def open_store(location: str | os.PathLike[str], hot_tier: str | None = None) -> Store:
    """The store behind a folder or a URL. Nothing is read or created yet.

    Without a `hot_tier` it has that of ROUTELAKE_HOT_TIER, and with an empty one it has none.
    """
    store = _store_at(location)
    hot_tier = os.environ.get("ROUTELAKE_HOT_TIER", "") if hot_tier is None else hot_tier
    if hot_tier != "":
        HotAddress.parse(hot_tier)
        if importlib.util.find_spec("mooncake") is None:
            raise MissingExtraError("mooncake is not installed: a hot tier needs routelake[hot-tier]")
        store.hot_tier = hot_tier
    return store


def _store_at(location: str | os.PathLike[str]) -> Store:
    url = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not url:
        raise InputError(f"a lake is a folder or a URL such as s3://bucket/prefix, not {location!r}")
    if url.lower().startswith("s3:/") and url[4:5] != "/":
        raise InputError(f"{url} lacks a slash: give an S3 lake as the text s3://bucket/prefix, not as a Path")
    scheme, separator, rest = url.partition("://")
    if not separator:
        return FolderStore(url)
    if scheme.lower() in ("file", "local"):
        return FolderStore(rest)
    if scheme.lower() in ("s3", "s3a"):
        return S3Store(rest)
    return FsspecStore(url)
