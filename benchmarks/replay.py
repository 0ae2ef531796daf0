"""Forward and backward with replay against native routing, at Qwen3-30B-A3B's width, on a GPU.

The model replays its own routing, so that both sides give the experts the same work. The output head is left out,
because in so shallow a model it would hide the layers' cost. Native routing is timed twice, to show the noise.
"""

import argparse
import csv
import statistics
import time
import uuid
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

import routelake
from routelake.models.moe import model_shape
from routelake.train import collate, replay

WIDTH = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# Sequences, their length, and whether the layers are checkpointed.
CASES = [(1, 2048, False), (2, 4096, False), (2, 4096, True), (4, 8192, True)]


def own_batch(model, num_sequences, length):
    """The model's routing of random tokens, by way of a lake."""
    run = routelake.Lake(f"memory://{uuid.uuid4().hex}").create_run("own", model_shape(model))
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(num_sequences, length))

    def stored(name, experts):
        with run.writer() as writer:
            for row in range(num_sequences):
                writer.append(f"{name}{row}", tokens[row], experts[row])
        return collate(run.get_many([f"{name}{row}" for row in range(num_sequences)])).to(model.device)

    blank = stored("blank", np.full((num_sequences, length - 1, run.shape.num_layers, run.shape.top_k), -1))
    with torch.no_grad(), replay(model, blank) as state:
        model(input_ids=blank.input_ids, use_cache=False)
    batch = stored("own", state.native_experts[:, :-1])
    return replace(batch, attention_mask=None)  # no padding, so attention takes its fastest path


def step(model, batch, replayed):
    """Seconds from an idle device to an idle device."""
    model.zero_grad()
    started = time.perf_counter()
    with replay(model, batch) if replayed else nullcontext():
        loss = model(**batch.model_inputs()).last_hidden_state[..., 0].float().square().mean()
        loss.backward()
    loss.item()  # waits for all that was queued
    return time.perf_counter() - started


def measure(model, batch, seconds):
    arms = {"native": [], "replay": [], "again": []}
    for replayed in (False, True):
        step(model, batch, replayed)
    order, deadline = list(arms), time.monotonic() + seconds
    while time.monotonic() < deadline or len(arms["native"]) % 3:
        for name in order:
            arms[name].append(step(model, batch, name == "replay"))
        order.append(order.pop(0))
    native, replayed, again = (1000 * statistics.median(times) for times in arms.values())
    both = 1000 * statistics.median(arms["native"] + arms["again"])
    return {
        "rounds": len(arms["native"]),
        "native_ms": round(both, 2),
        "replay_ms": round(replayed, 2),
        "overhead_percent": round(100 * (replayed / both - 1), 2),
        "noise_percent": round(100 * abs(again / native - 1), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="12 fit 80 GB")
    parser.add_argument("--seconds", type=float, default=7, help="for each case")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "replay.csv")
    parser.add_argument("--cases", type=int, default=len(CASES), help="run only the first few")
    options = parser.parse_args()
    config = transformers.AutoConfig.for_model("qwen3_moe", **WIDTH, num_hidden_layers=options.layers)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    context = {
        "device": torch.cuda.get_device_name() if model.device.type == "cuda" else model.device.type,
        "versions": f"torch={torch.__version__} transformers={transformers.__version__}",
    }
    rows = []
    for num_sequences, length, checkpointed in CASES[: options.cases]:
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        batch = own_batch(model.train(), num_sequences, length)
        case = {"layers": options.layers, "sequences": num_sequences, "length": length, "checkpointed": checkpointed}
        rows.append(case | measure(model, batch, options.seconds) | context)
        print(rows[-1], flush=True)
    with open(options.output, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
