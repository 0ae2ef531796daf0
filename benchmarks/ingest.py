"""File ingest against only parsing and base64-decoding the same vLLM JSON Lines, and its memory at 10x the input.

python -m benchmarks.ingest [speed] [memory]
"""

import base64
import io
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pybase64

import routelake
from benchmarks.common import GRANITE, save, trace
from routelake.ingest.files.listing import list_items
from routelake.ingest.files.store_files import Options, ingest_items

QWEN3 = routelake.ModelShape(num_layers=48, num_experts=128, top_k=8)
ROUNDS = 3
INPUT_BYTES = 128 << 20


def rollouts(shape, tokens):
    """Without end: the real trace at Granite's shape, or else stretches of it widened to 48 layers and 128 experts.

    Each has its experts renumbered in its own way, so that no two compress together.
    """
    real, random = trace(), np.random.default_rng(0)
    experts = np.concatenate([each["experts"] for each in real])
    token_ids = np.concatenate([each["token_ids"] for each in real])
    while True:
        for each in real:
            names = random.permutation(shape.num_experts).astype(np.uint8)
            if shape == GRANITE:
                yield each["token_ids"], names[each["experts"]], each["prompt_tokens"]
            else:
                rows = np.concatenate([experts[at : at + tokens - 1] for at in random.integers(0, 20_000, 2)], axis=1)
                yield token_ids[:tokens], names[rows * 4 + random.integers(0, 4, rows.shape, np.uint8)], tokens // 8


def vllm_reply(number, token_ids, experts, prompt_tokens, logprobs=False):
    """A chat reply as vLLM sends it with return_token_ids."""
    buffer = io.BytesIO()
    np.save(buffer, experts)
    generated = len(token_ids) - prompt_tokens
    entry = {"token": " word", "logprob": -0.5130516886711121, "bytes": list(b" word"), "top_logprobs": []}
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": " word" * generated},
        "logprobs": {"content": [entry] * generated} if logprobs else None,
        "finish_reason": "stop",
        "token_ids": token_ids[prompt_tokens:].tolist(),
        "routed_experts": base64.b64encode(buffer.getvalue()).decode(),
    }
    reply = {
        "id": f"chatcmpl-{number:016x}",
        "object": "chat.completion",
        "choices": [choice],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": generated},
        "prompt_token_ids": token_ids[:prompt_tokens].tolist(),
    }
    return json.dumps(reply, separators=(",", ":")).encode()


def write_input(path, shape, tokens, logprobs, size):
    with open(path, "wb") as file:
        for number, rollout in enumerate(rollouts(shape, tokens)):
            file.write(vllm_reply(number, *rollout, logprobs) + b"\n")
            if file.tell() >= size:
                return


def only_parse(path, decode=base64.b64decode):
    with open(path, "rb", buffering=1 << 20) as file:
        for line in file:
            for choice in json.loads(line)["choices"]:
                decode(choice["routed_experts"])


def ingest(path, shape, lake):
    report = ingest_items(routelake.Lake(lake).create_run("r", shape), list_items([path]).items, Options(engine="vllm"))
    assert not report.failed and report.stored + report.repeated
    return report


def timed(function, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu, result


def speed(folder):
    path = folder / "replies.jsonl"
    for shape, tokens, logprobs in (
        (GRANITE, None, False),
        (QWEN3, 8192, False),
        (QWEN3, 8192, True),
    ):
        write_input(path, shape, tokens, logprobs, INPUT_BYTES)
        rounds = []
        with tempfile.TemporaryDirectory(dir=folder) as lakes:
            for number in range(ROUNDS):
                parse, parse_cpu, _ = timed(only_parse, path)
                quick = timed(only_parse, path, partial(pybase64.b64decode, validate=True))[0]
                first, first_cpu, report = timed(ingest, path, shape, f"{lakes}/{number}")
                rounds.append((parse, quick, first, parse_cpu / first_cpu))
            again = timed(ingest, path, shape, f"{lakes}/0")[0]
        parse, quick, first, cpu_ratio = map(statistics.median, zip(*rounds, strict=True))
        megabytes = path.stat().st_size / 1e6
        yield {
            "layers": shape.num_layers,
            "tokens_per_reply": round(report.tokens / report.stored),
            "logprobs": logprobs,
            "parse_mb_s": megabytes / parse,
            "ingest_mb_s": megabytes / first,
            "ratio": parse / first,
            "ratio_of_cpu_time": cpu_ratio,
            "ratio_to_pybase64": quick / first,
            "million_tokens_s": report.tokens / first / 1e6,
            "second_run_mb_s": megabytes / again,
        }


def peak_of_ingest(path, shape, lake):
    """In MiB. Unlike getrusage, this figure is not inherited from the parent."""
    ingest(path, shape, lake)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def memory(folder):
    path = folder / "replies.jsonl"
    for shape, tokens in ((GRANITE, None), (QWEN3, 8192)):
        row = {"layers": shape.num_layers}
        for name, size in (("1x", INPUT_BYTES), ("10x", 10 * INPUT_BYTES)):
            write_input(path, shape, tokens, False, size)
            with (
                tempfile.TemporaryDirectory(dir=folder) as lake,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                row[f"peak_mib_{name}"] = process.submit(peak_of_ingest, path, shape, lake).result()
        yield row | {"ratio": row["peak_mib_10x"] / row["peak_mib_1x"]}


if __name__ == "__main__":
    for part in (speed, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                save(f"ingest_{part.__name__}", list(part(Path(scratch))))
