"""What the capture benchmarks share. Without a GPU they run at a toy size, to check the scripts, and save nothing."""

import csv
import os
import tempfile
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

import routelake
from routelake.capture import Recorder, Request

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
QWEN3 = routelake.ModelShape(num_layers=48, num_experts=128, top_k=8)
PAGE_SIZE = 16


def synchronize():
    if ON_GPU:
        torch.cuda.current_stream().synchronize()


def graphed(function):
    """A callable that replays `function` as a CUDA graph."""
    function()
    if not ON_GPU:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def random_ids(num_tokens, shape=QWEN3, dtype=torch.int64):
    """One [T, K] tensor for each layer, drawn evenly: the worst case for compression."""
    scores = (torch.rand(num_tokens, shape.num_experts, device=DEVICE) for _ in shape.moe_layers)
    return [layer.topk(shape.top_k).indices.to(dtype) for layer in scores]


def qwen3(**overrides):
    """Qwen3-30B-A3B with random weights."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936, "num_hidden_layers": 48}
    sizes |= overrides
    if not ON_GPU:
        sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "vocab_size": 2000, "num_hidden_layers": 2}
    config = Qwen3MoeConfig(
        **sizes, num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8
    )
    with DEVICE:
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        return AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="grouped_mm").eval()


@contextmanager
def local_run(shape):
    with tempfile.TemporaryDirectory() as folder:
        yield routelake.Lake(folder).create_run("benchmark", shape)


def percentiles(name, samples, points=(10, 50, 90)):
    return {f"{name}_p{point}": float(np.percentile(samples, point)) for point in points}


def save(name, rows):
    """Print the rows, and write them to results/NAME.csv with the machine and the versions."""
    rows = [{key: float(f"{v:.5g}") if isinstance(v, float) else v for key, v in row.items()} for row in rows]
    for row in rows:
        print(", ".join(f"{key}={value}" for key, value in row.items()), flush=True)
    if ON_GPU:
        versions = " ".join(
            f"{package}={version(package)}" for package in ("torch", "triton", "transformers", "pyarrow")
        )
        context = {"gpu": torch.cuda.get_device_name(), "cores": len(os.sched_getaffinity(0)), "versions": versions}
        with open(Path(__file__).parent / "results" / f"{name}.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, [*{key: None for row in rows for key in row}, *context], lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | context for row in rows)


class NoCapture:
    """The calls that a benchmark's engine makes."""

    def step(self, kv_slots, token_ids, positions):
        return nullcontext()

    def route(self, layer, ids):
        pass

    def allocate(self, blocks):
        pass

    def launched(self, num_tokens):
        pass

    def completed(self, kv_slots):
        pass

    def finish(self, sequences):
        pass

    def settle(self):
        pass


class OurCapture(NoCapture):
    def __init__(self, writer, num_blocks, **options):
        self.recorder = Recorder(writer, num_blocks=num_blocks, page_size=PAGE_SIZE, device=DEVICE, **options)
        self.step, self.route, self.allocate = self.recorder.step, self.recorder.route, self.recorder.allocate
        self.settle = self.recorder.flush

    def finish(self, sequences):
        self.recorder.finish(
            [
                Request(
                    one.name, one.tokens, one.blocks, prompt_tokens=one.prompt_tokens, cached_tokens=one.cached_tokens
                )
                for one in sequences
            ]
        )

    def close(self):
        self.recorder.close()
        counters = self.recorder.counters
        assert counters.requests and not counters.rows_missing + counters.rows_dropped + counters.lost_requests, (
            counters
        )
        return counters


class PeerCapture(NoCapture):
    """Our rewrite of the method of vLLM and SGLang, not their code: a copy per layer, an asynchronous copy to pinned
    memory each step, and a numpy scatter by KV slot. In its favour, ids are uint8 throughout, host memory is touched
    beforehand, and a finished request's rows are gathered but neither checked, encoded nor stored."""

    def __init__(self, shape, num_blocks, max_tokens):
        size = (max_tokens, shape.num_moe_layers, shape.top_k)
        self.buffer = torch.zeros(size, dtype=torch.uint8, device=DEVICE)
        self.pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=ON_GPU)
        self.rows = self.pinned.numpy()
        self.table = np.ones((num_blocks * PAGE_SIZE, *size[1:]), np.uint8)
        self.pages = self.table.reshape(num_blocks, PAGE_SIZE, *size[1:])
        self.last = None

    def route(self, layer, ids):
        self.buffer[: ids.shape[0], layer].copy_(ids)

    def launched(self, num_tokens):
        self.pinned[:num_tokens].copy_(self.buffer[:num_tokens], non_blocking=True)

    def completed(self, kv_slots):
        self.table[kv_slots] = self.rows[: len(kv_slots)]

    def finish(self, sequences):
        for one in sequences:
            rows = self.pages.take(one.blocks, 0).reshape(-1, *self.table.shape[1:])
            self.last = one.name, rows[: len(one.tokens) - 1]


class Sequence:
    def __init__(self, name, tokens, blocks, cached_tokens, num_replies):
        self.name, self.tokens, self.blocks = name, tokens, blocks
        self.prompt_tokens, self.cached_tokens, self.computed = len(tokens), cached_tokens, cached_tokens
        self.length = len(tokens) + num_replies
