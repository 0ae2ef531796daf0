"""Both adapters at Qwen3-30B-A3B's shape, on and off: python -m benchmarks.capture_transformers

`generate` is first checked against hooks on the routers. Both must capture every row.
"""

import dataclasses
import time
from contextlib import ExitStack

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.capture_common import DEVICE, ON_GPU, local_run, percentiles, qwen3, save
from routelake.capture import WriterProcess, model_shape, record_continuous, record_generate
from tests.capture.hooks import router_outputs, stacked

BATCH, PROMPT, REPLY, ROUNDS = (16, 48, 8, 3) if ON_GPU else (2, 20, 3, 1)


def generate(model, run, prompts):
    options = {"input_ids": prompts, "do_sample": True, "max_new_tokens": REPLY, "pad_token_id": 0}
    seconds = {"off": [], "on": []}
    with run.writer() as writer, record_generate(model, writer) as recording:
        names = [f"checked-{row}" for row in range(BATCH)]
        with router_outputs(model) as passes:
            recording.generate(request_ids=names, **options)
        for number in range(ROUNDS):
            for mode, samples in seconds.items():
                torch.manual_seed(number)
                began = time.perf_counter()
                if mode == "on":
                    recording.generate(request_ids=[f"{number}-{row}" for row in range(BATCH)], **options)
                else:
                    model.generate(**options).cpu()
                samples.append(time.perf_counter() - began)
    expected = torch.cat([stacked(one).unflatten(0, (BATCH, -1)) for one in passes], 1)
    np.testing.assert_array_equal([routing.experts[:-1] for routing in run.get_many(names)], expected)
    return seconds, recording.counters


def continuous(model, run, prompts):
    """One manager with capture and one without, each with its CUDA graphs, take turns over requests of many lengths."""
    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in fields else "block_size": 16, "num_blocks": 256, "max_batch_tokens": 128}
    sizes |= {"max_requests_per_batch": BATCH, "q_padding_interval_size": 128, "kv_padding_interval_size": 4096}

    def start(stack):
        config = ContinuousBatchingConfig(**sizes, use_cuda_graph=ON_GPU)
        manager = model.init_continuous_batching(GenerationConfig(do_sample=True, eos_token_id=-1), config)
        stack.callback(manager.stop)
        manager.start()
        return manager

    def sample(manager, number):
        began = time.perf_counter()
        for row, prompt in enumerate(prompts.tolist()):
            prompt[PROMPT // 2] = number  # the first half hits the prefix cache
            manager.add_request(prompt, f"c{number}-{row}", max_new_tokens=REPLY + row)
        outputs = [manager.get_result(timeout=120) for _ in range(BATCH)]
        assert not any(output.error for output in outputs)
        return time.perf_counter() - began

    seconds = {"off": [], "on": []}
    model.set_attn_implementation("sdpa")
    with WriterProcess(run, batch_age=0.1) as writer, ExitStack() as stack:
        managers = {"off": start(stack)}
        sample(managers["off"], 0)
        sample(managers["off"], 1)
        recording = stack.enter_context(record_continuous(model, writer))
        managers["on"] = start(stack)
        sample(managers["on"], 0)
        sample(managers["on"], 1)
        for number in range(2, ROUNDS + 2):
            for mode, manager in managers.items():
                seconds[mode].append(sample(manager, number))
    first, hit = run.get_many(["c0-0", "c1-0"])
    np.testing.assert_array_equal(first.experts[: PROMPT // 32 * 16], hit.experts[: PROMPT // 32 * 16])
    return seconds, recording.counters


def main():
    model, rows = qwen3(), []
    prompts = torch.randint(1, 2000, (BATCH, PROMPT), device=DEVICE)
    for adapter in (generate, continuous):
        with local_run(model_shape(model)) as run:
            seconds, counters = adapter(model, run, prompts)
        print(adapter.__name__, seconds, counters, flush=True)
        assert counters.rows_captured and not counters.rows_missing + counters.rows_dropped, counters
        rows += [
            {
                "adapter": adapter.__name__,
                "capture": mode,
                "rows_captured": counters.rows_captured if mode == "on" else 0,
                **percentiles("seconds", samples, (0, 50, 100)),
                "speed_vs_off": float(np.median(seconds["off"]) / np.median(samples)),
            }
            for mode, samples in seconds.items()
        ]
    save("capture_transformers", rows)


if __name__ == "__main__":
    main()
