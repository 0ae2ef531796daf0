"""A reply's base64 as an array, and how large a reply may be."""

import functools
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64
from numpy.lib import format as npy
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.shape import ModelShape

LIMIT_TOKENS = 1 << 20
_OTHER_BYTES_PER_TOKEN = 512  # text, token ids and logprobs
_MAX_NPY_HEADER = 4096


def reply_limit(shape: ModelShape, id_bytes: int = 4) -> int:
    """The bytes of a reply of LIMIT_TOKENS tokens, with room to spare."""
    return LIMIT_TOKENS * (math.ceil(shape.num_layers * shape.top_k * id_bytes * 4 / 3) + _OTHER_BYTES_PER_TOKEN)


def decode_base64(payload: Any, shape: ModelShape) -> NDArray[np.uint8]:
    if isinstance(payload, Mapping) and "request_id" in payload:
        raise InputError(f"the routing is in the lake already: the reply holds its key, {str(payload)[:200]}")
    if not isinstance(payload, str | bytes | memoryview):
        raise InputError(f"routed_experts must be base64 text, not {type(payload).__name__}")
    if len(payload) > reply_limit(shape):
        raise InputError(f"routed_experts has {len(payload):,} bytes, past the limit of {reply_limit(shape):,}")
    try:
        # About ten times as fast as the standard library, and it releases the GIL, which an event loop needs.
        return np.frombuffer(pybase64.b64decode(payload, validate=True), np.uint8)
    except ValueError as error:
        raise InputError(f"routed_experts is not valid base64, or is cut short: {error}") from error


def is_npy(data: NDArray[np.uint8]) -> bool:
    return data[: len(npy.MAGIC_PREFIX)].tobytes() == npy.MAGIC_PREFIX


@functools.lru_cache(8192)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """With its length. Replies of one length share a header, and to parse it is a twentieth of a short reply's time."""
    head = io.BytesIO(header)
    read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    return *read(head), head.tell()


def read_npy(data: NDArray[np.uint8]) -> NDArray[Any]:
    """A view of the integer array in `.npy` bytes. Nothing is allocated on the header's word."""
    if not is_npy(data):
        raise InputError("routed_experts is not a .npy array, as vLLM sends")
    head = data[:_MAX_NPY_HEADER].tobytes()
    try:  # The header ends with its first newline after the magic, the version and the length.
        shape, fortran_order, dtype, length = _read_header(head[: head.index(b"\n", 12) + 1])
    except Exception as error:  # it parses a Python literal, and passes on whatever that raises
        raise InputError("the .npy header of routed_experts is damaged") from error
    sizes, body = [int(size) for size in shape], data[length:]
    if dtype.kind not in "iu":
        raise InputError(f"routed_experts must hold integers, not {'Python objects' if dtype.hasobject else dtype}")
    if len(sizes) != 3:
        raise InputError(f"routed_experts must have the shape [rows, layers, top-k], not {sizes[:8]}")
    if math.prod(sizes) * dtype.itemsize != len(body) or not all(0 <= size < 2**31 for size in sizes):
        raise InputError(
            f"the .npy header of routed_experts claims {dtype.name} {sizes}, but {len(body):,} bytes follow it"
        )
    return body.view(dtype).reshape(sizes, order="F" if fortran_order else "C")
