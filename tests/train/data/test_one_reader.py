"""Only one process reads the catalog."""

import pickle

import pytest
import torch.distributed as distributed

from routelake import IncompleteError, InputError, Lake, NotFoundError
from routelake.train import Follower, RoutingDataset
from tests.lake.common import calls_to
from tests.train.samples import append, content, ids_of, new_run

IDS = [f"r{number}" for number in range(8)]
TOKEN_FILES_ONLY = {("get", "tokens")}


@pytest.fixture
def run(tmp_path):
    run = new_run(tmp_path)
    for ids in (IDS[:5], IDS[5:]):
        with run.writer() as writer:
            for name in ids:
                append(writer, name)
            append(writer, "open", final=False)
        run.compact() if "r0" in ids else run.finish()
    return run


def kinds(calls):
    return {(method, key.split("/")[0]) for method, key, _ in calls}


@pytest.fixture
def as_rank(monkeypatch):
    """Two ranks, one after the other: the second is sent what the first broadcast."""
    sent = []

    def become(rank):
        def broadcast(message, src):
            if rank == src:
                sent.append(pickle.dumps(message))
            else:
                message[:] = pickle.loads(sent.pop(0))

        calls = {"is_initialized": lambda: True, "get_rank": lambda: rank, "get_world_size": lambda: 2}
        for name, call in (calls | {"broadcast_object_list": broadcast}).items():
            monkeypatch.setattr(distributed, name, call)

    return become


@pytest.mark.parametrize("loader", [RoutingDataset, Follower])
def test_the_other_ranks_read_only_token_files(tmp_path, run, as_rank, loader):
    as_rank(0)
    first = ids_of(loader(run, 2))
    as_rank(1)
    own = (lake := Lake(tmp_path)).run("run")
    with calls_to(lake) as calls:
        second = list(loader(own, 2))
    assert kinds(calls) == TOKEN_FILES_ONLY
    assert sorted(first + ids_of(second)) == IDS
    assert second[0].experts[0, :5].tolist() == content(second[0].request_ids[0], 6)[1].tolist()


def test_the_first_ranks_error_is_raised_on_all(run, as_rank):
    for rank in range(2):
        as_rank(rank)
        with pytest.raises(NotFoundError, match="no complete request"):
            RoutingDataset(run, steps=5)


def test_a_dataset_of_plans_reads_only_token_files(tmp_path, run):
    plans = pickle.loads(pickle.dumps(run.locate(IDS[::-1])))
    own = (lake := Lake(tmp_path)).run("run")
    with calls_to(lake) as calls:
        assert ids_of(RoutingDataset(own, 3, plans=plans)) == IDS[::-1]
    assert kinds(calls) == TOKEN_FILES_ONLY


def test_plans_that_do_not_fit_are_refused(run):
    with pytest.raises(IncompleteError, match="'open'"):
        RoutingDataset(run, plans=run.locate(["open"]))
    with pytest.raises(InputError, match="give plans alone"):
        RoutingDataset(run, plans=run.locate(IDS), steps=0)
    with pytest.raises(InputError, match="not made from this run"):
        RoutingDataset(new_run(), plans=run.locate(IDS))
    with pytest.raises(InputError, match=r"run\.locate"):
        RoutingDataset(run, plans=IDS)
