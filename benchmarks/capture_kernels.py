"""GPU time of the step kernel and the finish kernel, beside their baselines: python -m benchmarks.capture_kernels"""

import time

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.capture_common import DEVICE, ON_GPU, PAGE_SIZE, graphed, percentiles, random_ids, save
from routelake import kernels
from routelake.kernels.finish import SPAN_FIELDS
from routelake.kernels.layout import Layout, new_control
from routelake.kernels.step import StepTokens

LAYOUT = Layout(48, 128, 8)
NUM_SLOTS = 2**18 if ON_GPU else 64
# Steps in one graph, each with ids of its own. At 8,192 tokens they total 200 MB or more, far beyond the L2 cache.
NUM_STEPS = 16 if ON_GPU else 1


def microseconds(function, repeats=30):
    samples = []
    for _ in range(repeats + 1 if ON_GPU else 2):
        if ON_GPU:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(200_000)  # so that the launch is queued before the clock starts
            start.record()
            function()
            end.record()
            end.synchronize()
            samples.append(1000 * start.elapsed_time(end))
        else:
            began = time.perf_counter()
            function()
            samples.append(1e6 * (time.perf_counter() - began))
    return np.array(samples[1:])


@triton.jit
def scatter_layer(ids, kv_slots, table, num_tokens, layer, ROW: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    k = tl.arange(0, K)[None, :]
    slot = tl.load(kv_slots + token, token < num_tokens, other=-1)
    expert = tl.load(ids + token * K + k, token < num_tokens)
    tl.store(table + slot * ROW + layer * K + k, expert.to(tl.uint8), slot >= 0)


def step_rows(num_tokens, dtype):
    """The two baselines are our rewrites of the peers' methods."""
    steps = [random_ids(num_tokens, dtype=dtype) for _ in range(NUM_STEPS)]
    if num_tokens > 256:  # a prefill fills whole blocks, and a decode step writes to one slot of each
        blocks = torch.randperm(NUM_SLOTS // PAGE_SIZE, device=DEVICE)[: num_tokens // PAGE_SIZE]
        slots = (blocks[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=DEVICE)).flatten()
    else:
        slots = torch.randperm(NUM_SLOTS, device=DEVICE)[:num_tokens]
    tokens = StepTokens(slots, slots.clone(), slots.clone())
    table, control = LAYOUT.new_table(NUM_SLOTS, DEVICE), new_control(DEVICE)
    buffer = torch.zeros((num_tokens, 48, 8), dtype=torch.uint8, device=DEVICE)
    byte_table = torch.zeros((NUM_SLOTS, 48, 8), dtype=torch.uint8, device=DEVICE)

    def copy_per_layer(ids):
        for layer in range(48):
            buffer[:, layer].copy_(ids[layer])

    def launch_per_layer(ids):
        for layer in range(48):
            scatter_layer[(triton.cdiv(num_tokens, 64),)](ids[layer], slots, byte_table, num_tokens, layer, 384, 8, 64)

    def ours(ids):
        kernels.TRITON.scatter_step(LAYOUT, table, control, tokens, ids)

    times = {
        method.__name__: microseconds(graphed(lambda method=method: [method(ids) for ids in steps])) / NUM_STEPS
        for method in (copy_per_layer, launch_per_layer, ours)
    }
    assert torch.equal(table[slots, :48].view(torch.uint8).view(-1, 48, 8), buffer)
    assert torch.equal(byte_table[slots], buffer)
    best = min(np.median(times["copy_per_layer"]), np.median(times["launch_per_layer"]))
    case = {"kernel": "step", "tokens": num_tokens, "ids": str(dtype).removeprefix("torch.")}
    return [
        {**case, "method": name, **percentiles("us", samples), "speedup": float(best / np.median(samples))}
        for name, samples in times.items()
    ]


def finish_case(num_tokens, span):
    table = LAYOUT.new_table(NUM_SLOTS, DEVICE)
    everything = torch.arange(NUM_SLOTS, device=DEVICE)
    tokens = StepTokens(everything, everything, everything)
    kernels.TRITON.scatter_step(LAYOUT, table, new_control(DEVICE), tokens, random_ids(NUM_SLOTS))
    num_spans, size = num_tokens // span, span * LAYOUT.num_columns
    plan = []
    for index in range(num_spans):
        at = index * (size + LAYOUT.count_words)
        plan += [num_spans * SPAN_FIELDS + index * span // PAGE_SIZE, 0, span, at, span, at + size]
    plan = torch.tensor(plan + torch.randperm(NUM_SLOTS // PAGE_SIZE).tolist(), device=DEVICE)
    return table, plan, torch.zeros(num_spans * (size + LAYOUT.count_words), dtype=torch.int64, device=DEVICE)


def finish_rows(num_tokens, span):
    table, plan, out = finish_case(num_tokens, span)
    expected, copy = out.clone(), table[:num_tokens].clone()
    reference = kernels.REFERENCE.span_gatherer(LAYOUT, table, PAGE_SIZE, new_control(DEVICE), expected)
    ours = kernels.TRITON.span_gatherer(LAYOUT, table, PAGE_SIZE, new_control(DEVICE), out)
    times = {
        "reference": microseconds(lambda: reference(plan, 0, num_tokens // span, 1), 10),
        "device_copy": microseconds(lambda: copy.copy_(table[:num_tokens])),
        "ours": microseconds(lambda: ours(plan, 0, num_tokens // span, 1)),
    }
    assert torch.equal(out, expected)
    return [
        {
            "kernel": "finish",
            "tokens": num_tokens,
            "method": name,
            **percentiles("us", samples),
            "speedup": float(np.median(times["reference"]) / np.median(samples)),
            "share_of_copy_bandwidth": float(np.median(times["device_copy"]) / np.median(samples)),
        }
        for name, samples in times.items()
    ]


def main():
    rows = []
    for dtype in (torch.int32, torch.int64):
        for num_tokens in (1, 64, 256, 8192) if ON_GPU else (2,):
            rows += step_rows(num_tokens, dtype)
    for num_tokens, span in ((2**18, 2048), (2048, 2048)) if ON_GPU else ((32, 16),):
        rows += finish_rows(num_tokens, span)
    save("capture_kernels", rows)


if __name__ == "__main__":
    main()
