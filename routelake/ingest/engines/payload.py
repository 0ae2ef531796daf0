"""A reply's base64 as an array, and how large a reply may be."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.shape import ModelShape

LIMIT_TOKENS = 1 << 20
_OTHER_BYTES_PER_TOKEN = 512  # text, token ids and logprobs
_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 4096
_NPY_HEADER = re.compile(
    rb"\{\s*'descr':\s*(?P<descr>.*?),\s*'fortran_order':\s*(?P<fortran>True|False),\s*"
    rb"'shape':\s*\((?P<shape>(?:[0-9]{1,20}(?:, ?|(?=\))))*)\),?\s*\}\s*"
)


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
    return data[: len(_NPY_MAGIC)].tobytes() == _NPY_MAGIC


def read_npy(data: NDArray[np.uint8]) -> NDArray[Any]:
    """A view of the integer array in `.npy` bytes. Nothing is allocated on the header's word."""
    head = data[:_MAX_NPY_HEADER].tobytes()
    if not is_npy(data):
        raise InputError("routed_experts is not a .npy array, as vLLM sends")
    first = 10 if head[6:7] == b"\x01" else 12
    end = first + int.from_bytes(head[8:first], "little")
    header = _NPY_HEADER.fullmatch(head[first:end]) if end <= len(head) else None
    if not header:
        raise InputError("the .npy header of routed_experts is damaged")
    descr = header["descr"].decode("latin1")
    if not re.fullmatch(r"'[<>|][iu][1248]'", descr):
        held = "Python objects" if "O" in descr else descr[:40]
        raise InputError(f"routed_experts must hold integers, not {held}")
    dtype, sizes = np.dtype(descr[1:-1]), [int(size) for size in re.findall(rb"[0-9]+", header["shape"])]
    if len(sizes) != 3:
        raise InputError(f"routed_experts must have the shape [rows, layers, top-k], not {sizes[:8]}")
    if math.prod(sizes) * dtype.itemsize != len(data) - end or max(sizes) >= 2**31:
        raise InputError(
            f"the .npy header of routed_experts claims {dtype.name} {sizes}, but {len(data) - end:,} bytes follow it"
        )
    return data[end:].view(dtype).reshape(sizes, order="F" if header["fortran"] == b"True" else "C")
