"""Paddle's `.pdtensor` files, which are pickles, read without Paddle and without `pickle`.

The opcodes are only turned into a description of the calls that they ask for. Nothing is imported or called, and the
description must be that of one integer array.
"""

import math
import pickle
import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake.errors import InputError

_MAX_OPCODES = 256  # an array takes about 60
_ALLOWED = {
    "numpy dtype": "dtype",
    "numpy ndarray": "ndarray",
    "numpy.core.multiarray _reconstruct": "reconstruct",
    "numpy._core.multiarray _reconstruct": "reconstruct",
    "numpy.core.numeric _frombuffer": "frombuffer",
    "numpy._core.numeric _frombuffer": "frombuffer",
    "builtins tuple": "tuple",
    "__builtin__ tuple": "tuple",
    "_codecs encode": "encode",  # how protocol 2 spells bytes
}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_INTEGER_CODES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class _Name:
    name: str


@dataclass
class _Call:
    name: str
    arguments: Any
    state: Any = None


def dumps(array: NDArray[Any]) -> bytes:
    """What `paddle.save` writes for an array."""
    return pickle.dumps(np.ascontiguousarray(array), protocol=4)


def loads(data: bytes) -> NDArray[Any]:
    try:
        return _array(_describe(data))
    except InputError:
        raise
    except (ValueError, LookupError, OverflowError, TypeError) as error:
        raise InputError(f"the pickle is damaged or cut short: {str(error)[:100]}") from error


def _describe(data: bytes) -> Any:
    if not data.startswith(pickle.PROTO):
        raise InputError("this is not a pickle, as paddle.save writes" if data else "the file is empty")
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MAX_OPCODES:
            raise InputError("the pickle holds more than one plain array")
        value: Any = argument
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(value)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                first = marks.pop() if name == "TUPLE" else -int(name[-1])
                stack[first:] = [tuple(stack[first:])]
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if value is None else value] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[value])
            case "GLOBAL":
                stack.append(_allowed(value))
            case "STACK_GLOBAL":
                stack[-2:] = [_allowed(" ".join(stack[-2:]))]
            case "REDUCE" if isinstance(stack[-2], _Name):
                stack[-2:] = [_Call(stack[-2].name, stack[-1])]
            case "BUILD" if isinstance(stack[-2], _Call):
                state = stack.pop()
                stack[-1].state = state
            case name:
                raise InputError(f"the pickle holds something other than a plain integer array (opcode {name})")
    return stack[-1]


def _allowed(qualified: str) -> _Name:
    if qualified not in _ALLOWED:
        raise InputError(f"the pickle calls {qualified.replace(' ', '.')[:100]}; only plain arrays are admitted")
    return _Name(_ALLOWED[qualified])


def _array(described: Any) -> NDArray[Any]:
    match described:
        case _Call("tuple", ((str(), array),)) | (str(), array):  # a tensor is saved with its name
            described = array
    match described:
        case _Call("reconstruct", (_Name("ndarray"), *_), (1, tuple(shape), dtype, bool(fortran), content)):
            pass
        case _Call("frombuffer", (content, dtype, tuple(shape), "C" | "F" as order)):
            fortran = order == "F"
        case _:
            raise InputError("the pickle holds something other than a plain integer array")
    match dtype:
        case _Call("dtype", (str(code), *_), (_, "<" | ">" | "|" as byte_order, *_)) if code in _INTEGER_CODES:
            dtype = np.dtype(byte_order + code)
        case _:
            raise InputError("the pickled array does not hold integers")
    match content:
        case _Call("encode", (str(text), "latin1")):
            content = text.encode("latin1")
    if not isinstance(content, bytes | bytearray) or not all(type(size) is int and size >= 0 for size in shape):
        raise InputError("the pickled array is damaged")
    if math.prod(shape) * dtype.itemsize != len(content):
        raise InputError(f"the pickled array claims to be {dtype.name} {list(shape)}, but holds {len(content):,} bytes")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")
