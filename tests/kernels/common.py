"""The kernels run natively on a GPU, and in Triton's interpreter elsewhere."""

import numpy as np
import pytest
import torch

from routelake import kernels
from routelake.kernels.layout import Layout

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")]
both = pytest.mark.parametrize("kernels", [kernels.TRITON, kernels.REFERENCE], ids=["triton", "reference"])

SHAPES = {
    "granite": Layout(24, 32, 8),
    "mixtral": Layout(32, 8, 2),
    "ernie": Layout(27, 64, 6),
    "qwen3-30b": Layout(48, 128, 8),
    "qwen3-235b": Layout(94, 128, 8),
    "deepseek-v3": Layout(58, 256, 8),
    "kimi-k2": Layout(60, 384, 8),
    "qwen3-next": Layout(48, 512, 10),
    "top-22": Layout(3, 512, 22),
    "top-1": Layout(3, 256, 1),
}


def random_ids(rng, num_tokens, layout):
    """[T, L, K] distinct ids. The first token holds the highest ones, where a narrow type would overflow."""
    ids = rng.random((num_tokens, layout.num_layers, layout.num_experts)).argsort(2)[:, :, : layout.top_k]
    ids[:1] = layout.num_experts - 1 - np.arange(layout.top_k)
    return np.ascontiguousarray(ids)


def on_device(values, dtype=torch.int64):
    return torch.as_tensor(np.array(values), dtype=dtype).to(DEVICE)
