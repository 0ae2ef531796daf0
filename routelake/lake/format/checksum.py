"""A checksum over a whole Parquet file, for those whose footer no other file vouches for.

Page CRCs leave out the footer and the page headers, where a flipped bit can change values without an error. The
checksum stands just before the footer, in bytes that Parquet readers never look at.
"""

import zlib
from typing import TypeVar

from routelake.errors import FormatError

Data = TypeVar("Data", bound=bytes | memoryview)

_MARK = b"RLKCRC32"


def added(data: bytes) -> bytes:
    return b"".join(added_in_pieces(memoryview(data)))


def added_in_pieces(data: memoryview) -> list[bytes | memoryview]:
    """`added`, without a copy."""
    footer = footer_start(data)
    return [data[:footer], _MARK, zlib.crc32(data).to_bytes(4, "little"), data[footer:]]


def is_present(data: bytes | memoryview) -> bool:
    mark = footer_start(data) - 4 - len(_MARK)
    return mark >= 0 and bytes(data[mark : mark + len(_MARK)]) == _MARK


def checked(data: Data, location: str) -> Data:
    """The same bytes, unless they fail their checksum. A file without one passes."""
    if is_present(data):
        view, footer = memoryview(data), footer_start(data)
        found = zlib.crc32(view[footer:], zlib.crc32(view[: footer - 4 - len(_MARK)]))
        if found != int.from_bytes(view[footer - 4 : footer], "little"):
            raise FormatError(f"{location} is damaged: it fails its checksum")
    return data


def footer_start(data: bytes | memoryview) -> int:
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")
