"""Memory between the host and the device, allocated once. Nothing here makes the stepping thread wait."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

# Pinned memory, in 64-bit words: 1 MiB for numbers on their way to the device, and 15 MiB for rows on their way back.
UPLOAD_WORDS = 2**17
DOWNLOAD_WORDS = 15 * 2**17

# A kernel reads a short vector straight from pinned memory. A longer one is worth a copy to the device first.
_MAX_SHARED_WORDS = 4096

_CAPTURE_MODE_RELAXED = 2


class Uploader:
    """Shows small vectors of integers to the device through a pinned buffer, whose two halves are used in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._pinned = torch.empty(UPLOAD_WORDS, dtype=torch.int64, pin_memory=True)
            self._copy = torch.empty(UPLOAD_WORDS, dtype=torch.int64, device=device)
            self._buffer = self._pinned.numpy().data
            self._half_words = UPLOAD_WORDS // 2
            self._last_read: list[Any] = [torch.Event(device), torch.Event(device)]
            self._half = self._used = 0

    def share(self, values: Sequence[int]) -> tuple[torch.Tensor, int]:
        """An int64 tensor that the next launch on the current stream may read, and where `values` begin in it."""
        size = len(values)
        if not self._on_gpu:
            return torch.from_numpy(np.array(values, np.int64)), 0
        if self._used + size > self._half_words and not self._turn(size):
            return torch.from_numpy(np.array(values, np.int64)).pin_memory().to(self._device, non_blocking=True), 0
        first = self._half * self._half_words + self._used
        self._used += size
        struct.pack_into(f"{size}q", self._buffer, 8 * first, *values)
        if size <= _MAX_SHARED_WORDS:
            return self._pinned, first
        self._copy[first : first + size].copy_(self._pinned[first : first + size], non_blocking=True)
        return self._copy, first

    def vector(self, values: Sequence[int]) -> torch.Tensor:
        tensor, first = self.share(values)
        return tensor[first : first + len(values)]

    def _turn(self, size: int) -> bool:
        """Move on to the other half, unless the device may still read it."""
        if size > self._half_words or not self._last_read[1 - self._half].query():
            return False
        self._last_read[self._half].record(torch.cuda.current_stream(self._device))
        self._half, self._used = 1 - self._half, 0
        return True


class Staging:
    """A ring of device memory. The stepping thread reserves regions, and the append thread releases them in order."""

    def __init__(self, num_words: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.words = torch.empty(num_words, dtype=torch.int64, device=device)
        self.size = num_words
        self.reserved = 0  # both only grow; a region lies at its number modulo the size
        self.released = 0

    def reserve(self, num_words: int) -> int | None:
        """The offset of a new region, or None if there is no room. Release it by copying `reserved` to `released`."""
        first = self.reserved
        to_end = self.size - first % self.size
        if num_words > to_end:
            first += to_end
            if self.released == self.reserved:  # empty, so the append thread has nothing to release
                self.released = self.reserved = first
        if first + num_words - self.released > self.size:
            return None
        self.reserved = first + num_words
        return first % self.size


class Downloader:
    """Copies staged words to ordinary host memory, on a side stream. It belongs to the append thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._pinned = torch.empty(DOWNLOAD_WORDS, dtype=torch.int64, pin_memory=True)
            # PyTorch hands out streams from a small pool per priority. Engines compute on the default priority.
            self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            self._copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]

    def adopt_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_stream(self._stream)
            # By default, waiting for an event here would break a CUDA graph that the engine is capturing meanwhile.
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def fetch(self, words: torch.Tensor, written: torch.Event | None) -> NDArray[np.int64]:
        if written is None:
            return words.numpy().copy()
        written.wait(self._stream)
        # Arrow's pool keeps its pages, where numpy's memory would be mapped and zeroed anew for most requests.
        host = np.frombuffer(pa.allocate_buffer(8 * len(words)), np.int64)
        for first in range(0, len(words), DOWNLOAD_WORDS):
            part = words[first : first + DOWNLOAD_WORDS]
            pinned = self._pinned[: len(part)].copy_(part, non_blocking=True)
            self._copied.record(self._stream)
            self._copied.synchronize()
            host[first : first + DOWNLOAD_WORDS] = pinned.numpy()
        return host
