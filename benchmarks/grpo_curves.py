"""A small MoE trained with TRL's GRPO, with and without replay, from rollouts in a lower precision.

The trainer is in float32. Rollouts are sampled in bfloat16, from weights that are rounded to FP8 but for the routers,
the embeddings and the head. Each job takes a core. `train FOLDER` writes grpo_curves.csv, and `plot FOLDER` draws it
with matplotlib.
"""

import argparse
import csv
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

MODES = {"measure": "native routing", "replay": "replay"}
COLUMNS = {
    "reward": "reward",
    "k3_kl": "routelake/k3_kl",
    "router_mismatch": "routelake/router_mismatch",
    "extreme_share": "routelake/extreme_share",
}


def sample_in_low_precision(model):
    import torch

    generate, fp8 = model.generate, torch.float8_e4m3fn

    def rounded(name, weight):
        if weight.dim() > 1 and ("self_attn" in name or "experts" in name):
            scale = weight.abs().amax(-1, keepdim=True) / torch.finfo(fp8).max
            weight = (weight / scale).to(fp8).float() * scale
        return weight.bfloat16()

    def in_low_precision(*args, **kwargs):
        exact = {name: parameter.data for name, parameter in model.named_parameters()}
        for name, parameter in model.named_parameters():
            parameter.data = rounded(name, exact[name])
        try:
            return generate(*args, **kwargs)
        finally:
            for name, parameter in model.named_parameters():
                parameter.data = exact[name]

    model.generate = in_low_precision


def job(mode, seed, steps):
    from transformers import PrinterCallback

    from examples.trl_grpo import GRPOTrainer, counts_on, make_config, make_model, make_prompts, make_tokenizer

    model = make_model(seed, layers=4, experts=16, top_k=2)
    sample_in_low_precision(model)
    with tempfile.TemporaryDirectory() as folder:
        schedule = {"max_steps": steps, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
        trainer = GRPOTrainer(
            model,
            reward_funcs=counts_on,
            args=make_config(folder, seed=seed, logging_steps=1, disable_tqdm=True, **schedule),
            train_dataset=make_prompts(),
            processing_class=make_tokenizer(),
            routelake={"mode": mode},
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [
        {"mode": mode, "seed": seed, "step": entry["step"]}
        | {ours: f"{entry[its]:.4g}" for ours, its in COLUMNS.items()}
        for entry in trainer.state.log_history
        if "reward" in entry
    ]


def train(options):
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_TELEMETRY="1")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(job, *each, options.steps) for each in product(MODES, range(options.seeds))]
        rows = [row for each in jobs for row in each.result()]
    with open(options.folder / "grpo_curves.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def plot(options):
    from matplotlib.figure import Figure

    table = np.genfromtxt(options.folder / "grpo_curves.csv", delimiter=",", names=True, dtype=None)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"k3_kl": "k3 KL from the rollouts to the trainer", "reward": "mean reward"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for (mode, label), color in zip(MODES.items(), ("tab:orange", "tab:blue"), strict=True):
            seeds = [table[(table["mode"] == mode) & (table["seed"] == seed)] for seed in np.unique(table["seed"])]
            for rows in seeds:
                axes.plot(rows["step"], rows[column], color=color, alpha=0.25, linewidth=0.6)
            mean = np.mean([rows[column] for rows in seeds], 0)
            axes.plot(seeds[0]["step"], mean, color=color, label=f"{label}, mean of {len(seeds)} seeds")
        axes.set(title=title, xlabel="step", yscale="log" if column == "k3_kl" else "linear")
    axes.legend(frameon=False)
    figure.savefig(options.folder / "grpo_curves.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "plot"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "results")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    (train if options.action == "train" else plot)(options)


if __name__ == "__main__":
    main()
