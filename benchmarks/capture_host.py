"""Time on the stepping thread over a whole workload: python -m benchmarks.capture_host

256 requests run at once, with 2,048-token prompts and 1,024-token replies, and prefill is chunked in with decode. In
place of a model the GPU idles for 2 ms a step. Only the time inside capture calls counts, finishes included.
"""

import time
from collections import defaultdict

import numpy as np
import torch

from benchmarks.capture_common import (
    DEVICE,
    ON_GPU,
    PAGE_SIZE,
    QWEN3,
    OurCapture,
    PeerCapture,
    Sequence,
    graphed,
    local_run,
    percentiles,
    random_ids,
    save,
    synchronize,
)
from routelake.capture import WriterProcess

RUNNING, PROMPT, REPLY, NUM_REQUESTS, BUDGET = (256, 2048, 1024, 384, 2048) if ON_GPU else (2, 32, 16, 3, 32)
NUM_BLOCKS = RUNNING * (PROMPT + REPLY) // PAGE_SIZE


def schedule():
    """Each step's new blocks, its columns (KV slot, token id, position), and the requests that it finishes."""
    rng, steps, running = np.random.default_rng(0), [], []
    free = rng.permutation(NUM_BLOCKS).tolist()
    waiting = [
        Sequence(f"r{number}", rng.integers(150_000, size=PROMPT).tolist(), [], 0, REPLY)
        for number in range(NUM_REQUESTS)
    ]
    while waiting or running:
        if waiting and len(running) < RUNNING:
            running.append(waiting.pop())
        new_blocks, columns, drawn = [], [], rng.integers(150_000, size=len(running)).tolist()
        for one, token in zip(running, drawn, strict=True):
            for position in range(one.computed, min(len(one.tokens), one.computed + BUDGET - len(columns))):
                if position % PAGE_SIZE == 0:
                    one.blocks.append(free.pop())
                    new_blocks.append(one.blocks[-1])
                columns.append((one.blocks[-1] * PAGE_SIZE + position % PAGE_SIZE, one.tokens[position], position))
                one.computed += 1
            if one.computed == len(one.tokens):
                one.tokens.append(token)
        finished = [one for one in running if len(one.tokens) == one.length]
        running = [one for one in running if len(one.tokens) < one.length]
        free += [block for one in finished for block in one.blocks]
        steps.append((new_blocks, np.ascontiguousarray(np.array(columns).T), finished))
    return steps


def run_workload(capture, steps, ids, use_graphs):
    """Microseconds in each kind of call, for each step."""
    inputs, spent = torch.full((3, BUDGET), -1, device=DEVICE), defaultdict(lambda: np.zeros(len(steps)))

    def forward(size):
        columns, layers = inputs[:, :size].unbind(), [layer[:size] for layer in ids]

        def route_all():
            with capture.step(*columns):
                for number, layer in enumerate(layers):
                    capture.route(number, layer)

        replay = graphed(route_all)
        return replay if use_graphs else route_all

    def timed(name, function, *args):
        began = time.perf_counter()
        function(*args)
        spent[name][index] += 1e6 * (time.perf_counter() - began)

    is_peer = isinstance(capture, PeerCapture)  # each method is timed only in the calls that it needs
    forwards = {size: forward(size) for size in (RUNNING, BUDGET)}
    for index, (new_blocks, columns, finished) in enumerate(steps):  # noqa: B007
        num_tokens = columns.shape[1]
        inputs.fill_(-1)
        inputs[:, :num_tokens] = torch.from_numpy(columns).to(DEVICE)
        if new_blocks and not is_peer:
            timed("allocate", capture.allocate, new_blocks)
        if ON_GPU:
            torch.cuda._sleep(4_000_000)
        step = forwards[RUNNING if num_tokens <= RUNNING else BUDGET]
        step() if use_graphs else timed("forward", step)  # the engine replays its graph with or without capture
        if is_peer:
            timed("after_step", capture.launched, num_tokens)
        synchronize()
        if is_peer:
            timed("after_step", capture.completed, columns[0])
        if finished:
            timed("finish", capture.finish, finished)
    return spent


def main():
    steps, ids, rows = schedule(), random_ids(BUDGET), []
    for use_graphs in (True, False):
        with local_run(QWEN3) as run, WriterProcess(run) as writer:
            peer, ours = PeerCapture(QWEN3, NUM_BLOCKS, BUDGET), OurCapture(writer, NUM_BLOCKS)
            spent = {
                name: run_workload(capture, steps, ids, use_graphs)
                for name, capture in (("peer_method", peer), ("ours", ours))
            }
            ours.settle()
            ours.close()
            np.testing.assert_array_equal(run.get(peer.last[0]).experts[:-1], peer.last[1])
        totals = {name: sum(parts.values()) for name, parts in spent.items()}
        rows += [
            {
                "steps_run_as": "cuda graphs" if use_graphs else "eager",
                "method": name,
                "steps": len(steps),
                "total_ms": float(total.sum() / 1000),
                "vs_peer_method": float(total.sum() / totals["peer_method"].sum()),
                **percentiles("step_us", total, (50, 99)),
                **{
                    f"{part}_ms": float(spent[name][part].sum() / 1000)
                    for part in ("allocate", "forward", "after_step", "finish")
                },
            }
            for name, total in totals.items()
        ]
    save("capture_host", rows)


if __name__ == "__main__":
    main()
