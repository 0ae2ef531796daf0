"""Triton, compiled on first use and launched with little host time. Without Triton only the references run."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ModuleNotFoundError:
    triton = tl = None

__all__ = ["HAS_TRITON", "Kernel", "next_power_of_2", "tl"]

HAS_TRITON = triton is not None


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Kernel:
    """A decorator for a Triton function whose constexpr parameters come last.

    Nothing is specialised on a run-time value, so one binary serves every call with the same constants and dtypes.
    That rules out a recompile in the middle of serving, and lets later launches skip Triton's argument inspection.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._binaries: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def jitted(self) -> Any:
        parameters = inspect.signature(self._function).parameters.values()
        variables = [parameter.name for parameter in parameters if parameter.annotation != "tl.constexpr"]
        return triton.jit(self._function, do_not_specialize=variables)

    @property
    def num_binaries(self) -> int:
        return len(self._binaries)

    def __call__(
        self,
        device: torch.device,
        num_programs: int,
        tensors: tuple[torch.Tensor, ...],
        scalars: tuple[Any, ...],
        constants: tuple[Any, ...],
        num_warps: int = 4,
    ) -> None:
        """Launch on the current stream of `device`."""
        if not num_programs:
            return
        if device.type != "cuda":  # the interpreter
            self.jitted[(num_programs,)](*tensors, *scalars, *constants)
        elif device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, num_programs, tensors, scalars, constants, num_warps)
        else:
            key = (device.index, num_warps, constants, *[tensor.dtype for tensor in tensors])
            binary = self._binaries.get(key)
            if binary is None:
                self._binaries[key] = self.jitted[(num_programs,)](*tensors, *scalars, *constants, num_warps=num_warps)
            else:
                # As Triton's own launch ends, less its profiler hooks. On an H200's host that is 6 µs in place of 12.
                stream = torch._C._cuda_getCurrentRawStream(device.index)
                launch = (num_programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None)
                binary.run(*launch, *[tensor.data_ptr() for tensor in tensors], *scalars, *constants)
