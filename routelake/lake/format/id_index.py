"""A part's index: a hash of each request id in it. New requests are told from old ones without reading the part."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake.format import parquet

Hashes = NDArray[np.int64]

BYTES_PER_ID = 8
_SCHEMA = pa.schema([pa.field("hash", pa.int64(), nullable=False)])


def hashes_of(request_ids: Iterable[str]) -> Hashes:
    digests = [blake2b(request_id.encode(), digest_size=BYTES_PER_ID).digest() for request_id in request_ids]
    return np.frombuffer(b"".join(digests), "<i8")


def contains(index: Hashes, hashes: Hashes) -> NDArray[np.bool_]:
    return np.asarray(index.take(np.searchsorted(index, hashes), mode="clip") == hashes)


def encode(hashes: list[Hashes]) -> bytes:
    """It empties the list, since a large part's index is most of a merge's memory."""
    index = np.concatenate(hashes)
    hashes.clear()
    index.sort()
    return parquet.encode(_SCHEMA, [pa.table([index], schema=_SCHEMA)], use_dictionary=False, write_statistics=False)


def decode(data: bytes, location: str) -> Hashes:
    return np.asarray(parquet.decode(data, _SCHEMA, location)["hash"].to_numpy())
