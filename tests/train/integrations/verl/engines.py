"""verl's real training worker and FSDP engine in two processes, without Ray or an engine: python -m ...engines NAMES

The lake has random routing, which no router would choose. Each setup's verdict goes to a file of its name.
"""

import multiprocessing
import os
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine_workers import TrainingWorker

import routelake
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.layouts import jagged
from routelake.train.integrations.verl import workers
from routelake.train.integrations.verl.samples import SAMPLES, Sample, with_plans
from tests.s3_server import free_port
from tests.train.integrations.verl import witness
from tests.train.integrations.verl.setups import SETUPS

SHAPE = routelake.ModelShape(4, 32, 4, moe_layers=(0, 2, 3))
PROMPT_TOKENS = 5
# By name: the tokens that the engine had, and those that the trainer has.
LENGTHS = {"whole": (21, 21), "cut": (30, 17), "eos": (12, 13), "tool": (15, 24), "gap": (19, 19), "absent": (0, 9)}


def record(lake):
    """Each rank's sequences by name, and the routing that each prefix must get."""
    run, random = routelake.Lake(lake).create_run("run", SHAPE), np.random.default_rng(0)
    sequences, expected = [{}, {}], {}
    with run.writer() as writer:
        for rank in range(2):
            for number, (name, (recorded, trained)) in enumerate(LENGTHS.items()):
                tokens = random.integers(20, 500, max(recorded, trained))
                tokens[0] = 1 + 8 * rank + number
                experts = random.random((max(recorded - 1, 0), 3, 32)).argsort()[..., :4]
                if name == "gap":
                    experts[7:10] = -1
                if recorded:
                    writer.append(f"{name}{rank}", tokens[:recorded], experts, prompt_tokens=PROMPT_TOKENS)
                sequences[rank][name] = tokens[:trained]
                expected |= {tuple(tokens[: at + 1]): [row] for at, row in enumerate(experts) if row[0, 0] >= 0}
    return run, sequences, expected


def make_worker(model, engine, folder):
    model = {"override_config": {"attn_implementation": "packed"}, "use_remove_padding": True} | model
    precision = dict.fromkeys(["param_dtype", "reduce_dtype", "buffer_dtype"], "fp32")
    sizes = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 130, "infer_max_token_len_per_gpu": 150}
    worker = TrainingWorker(
        configs.TrainingWorkerConfig(
            model_type="language_model",
            model_config=configs.HFModelConfig(path=str(folder / "model"), **model),
            engine_config=configs.FSDPEngineConfig(mixed_precision=precision, **sizes | engine),
            optimizer_config=configs.FSDPOptimizerConfig(lr=1e-3, total_training_steps=2),
            checkpoint_config=CheckpointConfig(),
        )
    )
    worker.reset()
    worker.set_loss_fn(lambda model_output, data, dp_group: (-model_output["log_probs"].values().mean(), {}))
    return worker


def make_batch(samples, sequences, **meta):
    rows = [torch.tensor(tokens) for tokens in sequences]
    masks = jagged([torch.ones(len(row) - PROMPT_TOKENS, dtype=torch.int64) for row in rows])
    columns = {
        "input_ids": jagged(rows),
        "position_ids": jagged([torch.arange(len(row)) for row in rows]),
        "response_mask": masks,
        "loss_mask": masks,
        "rollout_log_probs": masks * -6.0,
        SAMPLES: NonTensorStack(*(sample.pack() for sample in samples)),
    }
    data = TensorDict(columns, batch_size=len(rows))
    tensordict_utils.assign_non_tensor(data, temperature=1.0, **meta)
    return data


def take_notes(size):
    """What this rank's hooks have seen since the last call, with the parts of its sequence-parallel group joined."""
    notes = witness.take("layer")
    if size == 1:
        return notes
    torch.distributed.all_gather_object(ranks := [None] * size, notes)
    return witness.joined(ranks)


def check(name, folder, run, sequences, expected):
    model, engine, options = SETUPS[name]
    worker = make_worker(model, engine, folder)
    settings = Settings.read({"lake": "unused", "run": "run", "missing": "native", "timeout": 0} | options)
    process = SimpleNamespace(worker_dict={"actor": SimpleNamespace(actor=worker)})
    workers.install(process, settings, SHAPE)
    rank, size = worker.engine.get_data_parallel_rank(), worker.engine.ulysses_sequence_parallel_size
    samples = [Sample(key, f"{key}{rank}", min(lengths) or lengths[1]) for key, lengths in LENGTHS.items()]
    samples = with_plans(run, samples, Settings(lake="", run="run", missing="native", timeout=0), Tally())
    samples += [Sample(f"pad{number}", padding=True) for number in range(2)]
    rows = [*sequences[rank].values(), [0] * 128, [0] * 128]
    batch = partial(make_batch, samples, rows)
    forced = expected if settings.replays else {}

    if settings.missing == "stop":
        try:
            worker.infer_batch(batch(compute_loss=False))
        except routelake.IncompleteError as error:
            assert f"'gap{rank}'" in str(error) and "position 7" in str(error)
            return
        raise AssertionError("it went on")
    if model.get("lora_rank"):
        worker.infer_batch(batch(compute_loss=False, no_lora_adapter=True))
        assert witness.compare(take_notes(size), {}).forced == 0
    if name != "bypass":
        output = worker.infer_batch(batch(compute_loss=False))
        first = witness.compare(take_notes(size), forced)
    worker.train_mini_batch(data=batch(mini_batch_size=4 * (2 // size), epochs=1 if name == "bypass" else 2))
    notes = take_notes(size)
    update = witness.compare(notes, forced)
    assert any(note["again"] for note in notes) == model.get("enable_gradient_checkpointing", True)

    torch.distributed.all_gather_object(tallies := [None] * 2, workers.take_tally(process))
    metrics = {key.removeprefix("routelake/"): value for key, value in Tally.of_workers(tallies).metrics().items()}
    # Of each sequence all tokens but the last, less the tails, the gap and the absent request.
    assert metrics["replayed_share"] == settings.replays * (20 + 16 + 11 + 14 + 15) / (20 + 16 + 12 + 23 + 18 + 8)
    assert (metrics["missing_requests"], metrics["missing_tokens"]) == (2 * 2 // size, (3 + 8) * 2 // size)
    assert metrics["router_mismatch"] > 0.99 and metrics["k3_kl"] > 0 and metrics["max_vio"] > 0
    assert bool(update.forced) == settings.replays
    if name != "bypass":
        assert first.forced == settings.replays * 3 * (20 + 16 + 11 + 14 + 15)
        ratios = []
        if output is not None:
            for row, sample in zip(output["log_probs"].unbind(), samples[:6], strict=False):
                ratios += (row[PROMPT_TOKENS - 1 : sample.num_tokens - 1] + 6).tolist()
        torch.distributed.all_gather_object(everyone := [None] * 2, ratios)
        ratios = np.concatenate(everyone)
        np.testing.assert_allclose(metrics["k3_kl"], np.mean(np.exp(ratios) - 1 - ratios), rtol=1e-4)


def main(rank, port, names, folder, recorded):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for name in names:
        try:
            check(name, folder, *recorded)
            verdict = "passed"
        except Exception:
            verdict = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(verdict)
        if verdict != "passed":  # the other rank may be waiting for this one
            os._exit(1)


if __name__ == "__main__":
    arguments = free_port(), sys.argv[1:], Path.cwd(), record(Path.cwd() / "lake")
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, *arguments)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
