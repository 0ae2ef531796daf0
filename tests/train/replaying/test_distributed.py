"""Two real ranks over gloo, on loopback."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from routelake import Lake, ModelShape
from routelake.train import Follower, RoutingDataset, collate, replay
from tests.tiny_models import tiny_model
from tests.train.reference import assert_same_gradients, by_hand, take_gradients
from tests.train.samples import append, new_run

IDS = [f"r{number}" for number in range(5)]


def summed_loss(model, batch):
    logits = model(**batch.model_inputs()).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.targets, reduction="sum") / 20


def one_rank(folder, rank):
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    run, results = Lake(f"{folder}/lake").run("run"), {}
    for reentrant in (None, False, True):
        model = tiny_model("qwen3_moe").train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        parallel = DistributedDataParallel(model)
        for batch in RoutingDataset(run, 1, shuffle=True):  # the last batch of rank 1 is empty
            with replay(parallel, batch):
                loss = summed_loss(parallel, batch)
            (2 * loss).backward()
        results[reentrant] = take_gradients(model)

    model, mesh = tiny_model("qwen3_moe").train(), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for batch in RoutingDataset(run, 2):
        with replay(model, batch):
            loss = summed_loss(model, batch)
        (2 * loss).backward()
    results["sharded"] = {name: gradient.full_tensor() for name, gradient in take_gradients(model).items()}

    if rank == 0:  # it looks at the run before it grows, and rank 1 after
        earlier, look = [run._snapshot()], run._snapshot
        run._snapshot = lambda: earlier.pop() if earlier else look()
        with run.writer() as writer:
            append(writer, "later")
            append(writer, "latest")
        run.finish()
    distributed.barrier()
    results["dataset"] = [batch.request_ids for batch in RoutingDataset(run, 2)]
    results["follower"] = [batch.request_ids for batch in Follower(run, 2)]
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = new_run(folder / "lake", ModelShape(3, 8, 2))
    with run.writer() as writer:
        for number, name in enumerate(IDS):
            append(writer, name, 5 + number)
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-m", __name__, folder, str(rank)], env=settings) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return run, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("setting", [None, False, True, "sharded"])
def test_ddp_and_fsdp_give_the_gradients_of_one_process_over_all_requests(outcome, setting):
    run, ranks = outcome
    model, batch = tiny_model("qwen3_moe").train(), collate(run.get_many(IDS))
    with by_hand(model, batch):
        summed_loss(model, batch).backward()
    expected = take_gradients(model)
    for results in ranks:
        assert_same_gradients(results[setting], expected)


@pytest.mark.parametrize(("loader", "expected"), [("dataset", IDS), ("follower", ["later", "latest", *IDS])])
def test_ranks_agree_on_a_growing_run_and_get_equally_many_batches(outcome, loader, expected):
    first, second = (results[loader] for results in outcome[1])
    assert len(first) == len(second) == 2
    assert sorted(name for batch in first + second for name in batch) == expected


if __name__ == "__main__":
    one_rank(sys.argv[1], int(sys.argv[2]))
