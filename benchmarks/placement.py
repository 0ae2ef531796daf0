"""Placements of the Granite trace's experts on 8 ranks, judged on requests that the fit did not see.

`python -m benchmarks.placement`. Each of 20 draws halves the 64 rollouts, writes one half as steps 0 to 7 and the other
as step 8, and runs `routelake placement`. The file that it wrote is then judged here, from the trace itself.
A split by prompt is the harder one: the fit has seen no sample of the prompts that it is judged on.
"""

import contextlib
import io
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import routelake
from benchmarks import common
from routelake.cli.commands.placement import placement

RANKS, DRAWS, FIT_STEPS = 8, 20, 8


def load_of(rollouts) -> np.ndarray:
    experts = np.concatenate([rollout["experts"] for rollout in rollouts])
    return np.stack([np.bincount(layer.ravel(), minlength=32) for layer in experts.transpose(1, 0, 2)])


def balancedness(load: np.ndarray, held) -> float:
    by_slot = np.stack([counts[row] / np.bincount(row)[row] for counts, row in zip(load, held, strict=True)])
    by_rank = by_slot.reshape(len(load), RANKS, -1).sum(axis=2)
    return float((by_rank.mean(axis=1) / by_rank.max(axis=1)).mean())


def greedy(load: np.ndarray) -> list[list[int]]:
    """The baseline: the busiest expert first, each to the lightest rank that has room."""
    rows = []
    for counts in load:
        ranks = [[] for _ in range(RANKS)]
        for expert in np.argsort(-counts):
            min((held for held in ranks if len(held) < 4), key=lambda held: counts[held].sum()).append(expert)
        rows.append([expert for held in ranks for expert in held])
    return rows


def one_draw(fitted, held_out, folder: Path) -> dict[str, float]:
    with routelake.Lake(folder).create_run("r", common.GRANITE, buckets=1).writer() as writer:
        for number, rollout in enumerate(fitted + held_out):
            writer.append(str(number), **rollout, step=min(number * FIT_STEPS // len(fitted), FIT_STEPS))
    load = load_of(held_out)
    found = {"default": balancedness(load, [np.arange(32)] * 24), "greedy": balancedness(load, greedy(load_of(fitted)))}
    for slots in (32, 40):
        with contextlib.redirect_stdout(io.StringIO()):
            placement(str(folder), "r", RANKS, slots, f"0-{FIT_STEPS - 1}", output=folder / "map.json")
        held = json.loads((folder / "map.json").read_text())["physical_to_logical_map"]
        found[f"{slots} slots"] = balancedness(load, held)
    return found


def main() -> None:
    trace, found = common.trace(), defaultdict(list)
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        prompts = list(random.permutation(sorted({rollout["group"] for rollout in trace})))
        orders = {
            "request": [trace[number] for number in random.permutation(len(trace))],
            "prompt": sorted(trace, key=lambda rollout: prompts.index(rollout["group"])),
        }
        for split, order in orders.items():
            with tempfile.TemporaryDirectory() as folder:
                for name, value in one_draw(order[:32], order[32:], Path(folder)).items():
                    found[split, name].append(value)
    rows = [
        {"split": split, "placement": name, "median": float(np.median(each)), "low": min(each), "high": max(each)}
        for (split, name), each in found.items()
    ]
    common.save("placement", rows)


if __name__ == "__main__":
    main()
