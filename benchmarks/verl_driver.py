"""Bytes through verl's driver and TransferQueue for one step: routelake's keys and plans, against tensors of routing.

Run it in verl's environment (.ci/verl-env): python -m benchmarks.verl_driver
It uses the driver's own function on a real lake, and counts each message as TransferQueue and Ray would encode it.
"""

import json
import tempfile
import uuid
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from ray import cloudpickle
from tensordict import NonTensorStack, TensorDict
from transfer_queue.utils import serial_utils

import routelake
from benchmarks.common import save
from routelake.train import collate, to_verl
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.verl import driver
from routelake.train.integrations.verl.samples import KEYS, SAMPLES
from routelake.train.replaying.report import ReplayReport

SHAPE = routelake.ModelShape(num_layers=48, num_experts=128, top_k=8)  # Qwen3-30B-A3B
REQUESTS, GROUP, TOKENS, PROMPT_TOKENS, WORKERS = 512, 8, 8192, 1024, 8


def encoded_bytes(message):
    return sum(memoryview(frame).nbytes for frame in serial_utils.encode(message))


def record(run):
    """The lake's key for each of verl's. A plan's size does not depend on which experts were chosen."""
    experts = np.broadcast_to(np.arange(SHAPE.top_k, dtype=np.uint8), (TOKENS - 1, SHAPE.num_layers, SHAPE.top_k))
    random, keys = np.random.default_rng(0), {}
    with run.writer() as writer:
        for _ in range(REQUESTS // GROUP):
            group, prompt = str(uuid.uuid4()), random.integers(150_000, size=PROMPT_TOKENS)
            for sample in range(GROUP):
                keys[f"{group}_{sample}_0"] = key = f"{group}_{sample}-0-0"
                tokens = np.concatenate([prompt, random.integers(150_000, size=TOKENS - PROMPT_TOKENS)])
                tags = {"step": 1, "policy_version": 0, "group": group, "episode": f"{group}_{sample}"}
                writer.append(key, tokens, experts, prompt_tokens=PROMPT_TOKENS, **tags)
    return keys


def main(folder):
    settings = Settings(lake=folder, run="grpo")
    run = settings.open_run(SHAPE)
    keys = record(run)
    read = TensorDict({KEYS: NonTensorStack(*(json.dumps([[key, TOKENS]]) for key in keys.values()))}, REQUESTS)
    batch = SimpleNamespace(keys=list(keys), tags=[{}] * REQUESTS, partition_id="train", fields=None)
    with mock.patch.object(driver, "tq") as queue:
        queue.kv_batch_get.return_value = read
        driver.send_plans(batch, run, settings, Tally())
    written = queue.kv_batch_put.call_args.kwargs["fields"]

    routing, tally = run.get(next(iter(keys.values()))), Tally()
    tally.add_routing(collate([routing]), ReplayReport(TOKENS, 1, dict.fromkeys(SHAPE.moe_layers, 1)), True)
    parts = {
        "keys": encoded_bytes(list(read[KEYS])),
        "plans": encoded_bytes(list(written[SAMPLES])),
        "rewards": len(cloudpickle.dumps({key: float(n) for n, key in enumerate(keys.values())})),
        "metrics": WORKERS * len(cloudpickle.dumps(tally)),
    }
    one = to_verl([routing])["routed_experts"].values()
    assert one.dtype == torch.int16  # as verl keeps it
    tensors, ours = REQUESTS * encoded_bytes(one), sum(parts.values())
    row = {"requests": REQUESTS, "tokens": TOKENS, "workers": WORKERS, **parts, "routelake": ours, "tensors": tensors}
    save("verl_driver", [row | {"one_in": tensors / ours}])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
