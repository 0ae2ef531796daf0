"""Checking a column chunk of a Parquet file without decoding it, for DuckDB, which checks nothing.

A page's CRC covers its body, but not its header, where one flipped bit can change values without an error. So each
field of a header is held against the footer, which has a checksum of its own, or against the body.
The fields are those of parquet.thrift's PageHeader. Columns are flat, of fixed width, and compressed with zstd.
"""

import zlib
from typing import Any

import pyarrow.parquet as pq

Struct = dict[int, Any]  # by 16 x the field's number + its Thrift type, so that a field of another type is absent

_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_TYPE, _SIZE, _STORED_SIZE, _CRC = 0x15, 0x25, 0x35, 0x45
_DATA_V1, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _RLE = 0, 3
_ENCODINGS = {0: "PLAIN", 5: "DELTA_BINARY_PACKED", 8: "RLE_DICTIONARY", 9: "BYTE_STREAM_SPLIT"}
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_ZSTD = b"\x28\xb5\x2f\xfd"


def is_intact(data: bytes, start: int, chunk: pq.ColumnChunkMetaData, nullable: bool) -> bool:
    """Whether the chunk that begins at data[start] is as it was written."""
    at, stop = start, start + chunk.total_compressed_size
    size_left, values_left = chunk.total_uncompressed_size, chunk.num_values
    view = memoryview(data)
    try:
        while at < stop:
            header, body = _struct(data, at)
            end = body + header[_STORED_SIZE]
            if end < body or zlib.crc32(view[body:end]) != header[_CRC] & 0xFFFFFFFF:
                return False
            if at == start and chunk.has_dictionary_page:
                page = header[0x7C]
                fits = header[_TYPE] == _DICTIONARY and page[0x25] == _PLAIN
                fits = fits and page[0x15] * _WIDTHS[chunk.physical_type] == header[_SIZE]
            elif header[_TYPE] == _DATA_V1:
                page = header[0x5C]
                fits = page[0x35] == page[0x45] == _RLE and _values_fit(chunk, page[0x15], page[0x25], page.get(0x5C))
                values_left -= page[0x15]
            else:
                page = header[0x8C]
                fits = header[_TYPE] == _DATA_V2 and _values_fit(chunk, page[0x15], page[0x45], page.get(0x8C))
                fits = fits and _levels_fit(view[body:end], page, header[_SIZE], chunk, nullable)
                values_left -= page[0x15]
            if not fits:
                return False
            size_left -= body - at + header[_SIZE]
            at = end
    except (LookupError, RecursionError):  # a field is absent, or the header runs on
        return False
    return bool(at == stop and size_left == values_left == 0)


def _values_fit(chunk: pq.ColumnChunkMetaData, count: int, encoding: int, statistics: Struct | None) -> bool:
    """A reader may skip a page by its statistics. They hold each bound twice, and a chunk's only page has its own."""
    if _ENCODINGS[encoding] not in (("RLE_DICTIONARY",) if chunk.has_dictionary_page else chunk.encodings):
        return False
    if not statistics:
        return True
    high, low = statistics.get(0x18), statistics.get(0x28)
    if high and low and (high, low, 0) == (statistics.get(0x58), statistics.get(0x68), statistics.get(0x36)):
        return True
    highest, lowest = ({statistics[key] for key in keys if key in statistics} for keys in ((0x18, 0x58), (0x28, 0x68)))
    width = _WIDTHS[chunk.physical_type]
    if count == chunk.num_values:
        whole = chunk.statistics
        if whole is None or statistics.get(0x36, whole.null_count) != whole.null_count:
            return False
        if whole.has_min_max and chunk.physical_type.startswith("INT"):
            highest.add(whole.max_raw.to_bytes(width, "little", signed=True))
            lowest.add(whole.min_raw.to_bytes(width, "little", signed=True))
    return all(len(bounds) <= 1 and {*map(len, bounds)} <= {width} for bounds in (highest, lowest))


def _levels_fit(body: memoryview, page: Struct, size: int, chunk: pq.ColumnChunkMetaData, nullable: bool) -> bool:
    """A version-2 page says how many values are NULL, where the flags for that end, and if the rest is compressed."""
    count, nulls, levels = page[0x15], page[0x25], page[0x55]
    if page[0x35] != count or page[0x65] or levels < 0:
        return False
    if not (size == len(body) if 0x72 in page else body[levels : levels + 4] == _ZSTD):
        return False
    if not nullable:
        return bool(nulls == levels == 0)
    if page[0x45] == _PLAIN:
        return bool(size - levels == (count - nulls) * _WIDTHS[chunk.physical_type])
    at = seen = present = 0
    while seen < count:  # runs of one flag, and groups of eight flags in a byte
        run, at = _varint(body, at)
        length, packed = divmod(run, 2)
        present += int.from_bytes(body[at : at + length]).bit_count() if packed else length * body[at]
        seen, at = (seen + 8 * length, at + length) if packed else (seen + length, at + 1)
    return bool(at == levels and present == count - nulls)


def _struct(data: bytes, at: int) -> tuple[Struct, int]:
    """A struct in Thrift's compact protocol, and where it ends."""
    fields: Struct = {}
    number = 0
    while tag := data[at]:
        if tag == 0x15:  # the next field, and an integer: nearly all are
            number, value, at = number + 0x10, data[at + 1], at + 2
            if value > 0x7F:
                value, at = (value & 0x7F | byte << 7, at + 1) if (byte := data[at]) < 0x80 else _varint(data, at - 1)
            fields[number + _I32] = (value >> 1) ^ -(value & 1)
            continue
        number, kind, at = number + (tag & 0xF0), tag & 0x0F, at + 1
        if tag < 0x10:
            raise LookupError("no field of a page's header is so far from the one before")
        if kind in (_I32, _I64):
            value, at = _varint(data, at)
            fields[number + kind] = (value >> 1) ^ -(value & 1)
        elif kind == _STRUCT:
            fields[number + kind], at = _struct(data, at)
        elif kind == _BINARY:
            length, at = (byte, at + 1) if (byte := data[at]) < 0x80 else _varint(data, at)
            fields[number + kind], at = data[at : at + length], at + length
        elif kind in (_TRUE, _FALSE):
            fields[number + kind] = None
        else:
            raise LookupError("a page's header has no field of this type")
    return fields, at + 1


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if shift > 63:
            raise LookupError("the number has no end")
    return value | byte << shift, at + 1
