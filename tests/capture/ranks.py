"""Four real processes on gloo: two data-parallel replicas of two ranks each. Run by test_distributed.py."""

import json
import multiprocessing
import sys

import numpy as np
import torch
import torch.distributed as dist

import routelake
from routelake.capture import Recorder, Request

SHAPE = routelake.ModelShape(6, 300, 3)
STEP_SIZES = [5, 1, 0, 4]  # uneven slices, a rank with no token, an empty step, even slices
NUM_TOKENS = sum(STEP_SIZES)
LAYOUTS = ["tensor", "expert", "sliced", "sliced-per-layer", "sliced-silent"]


def experts_of(replica):
    scores = np.random.default_rng(replica).random((NUM_TOKENS, SHAPE.num_layers, SHAPE.num_experts))
    return torch.tensor(scores.argsort(2)[:, :, : SHAPE.top_k])


def serve(run, layout, rank, group):
    """Returns how many collectives the recorder's group saw."""
    replica, member = divmod(rank, 2)
    options = {"shape": SHAPE, "num_blocks": 4, "page_size": 4, "device": "cpu", "per_layer": "per-layer" in layout}
    writer = run.writer() if member == 0 else None
    before, first = group._get_sequence_number_for_group(), 0
    with Recorder(writer, token_group=group if "sliced" in layout else None, **options) as recorder:
        for size in STEP_SIZES:
            positions, ours = torch.arange(first, first + size), experts_of(replica)[first : first + size]
            with recorder.step(positions, positions + 100, positions):
                for layer in range(SHAPE.num_layers):
                    ids = ours[:, layer].contiguous()
                    if layout == "expert":  # the engine gathers both replicas' tokens before it routes
                        everyone = [torch.empty_like(ids) for _ in range(4)]
                        dist.all_gather(everyone, ids)
                        ids = torch.cat(everyone[::2])[replica * size : (replica + 1) * size]
                    elif "sliced" in layout:
                        per_rank = -(-size // 2)
                        ids = ids[member * per_rank : (member + 1) * per_rank]
                    if not ("silent" in layout and (member, layer, size) == (1, 2, 5)):
                        recorder.route(layer, ids)
                    if "per-layer" in layout:
                        ids += 1
            first += size
        recorder.finish([Request(f"{layout}-{replica}", list(range(100, 101 + NUM_TOKENS)), [0, 1, 2])])
    if writer:
        writer.close()
    return group._get_sequence_number_for_group() - before


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=4, rank=rank)
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    run = routelake.Lake(f"{folder}/lake").run("run")
    collectives = {layout: serve(run, layout, rank, group) for layout in LAYOUTS}
    with open(f"{folder}/collectives-{rank}.json", "w") as file:
        json.dump(collectives, file)
    dist.destroy_process_group()


if __name__ == "__main__":  # forked from here, the ranks share one import of torch
    ranks = [
        multiprocessing.get_context("fork").Process(target=main, args=(sys.argv[1], n), daemon=True) for n in range(4)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    sys.exit(any(process.exitcode != 0 for process in ranks))
