"""Loaders and their saved states across rewinds, reused ids and releases."""

import json
import random
from itertools import islice

import pytest

from routelake import InputError, Lake, NotFoundError
from routelake.train import Follower, RoutingDataset
from tests.train.samples import append, content, ids_of, new_run


def write(run, names, step, length=6):
    with run.writer(batch_age=60) as writer:
        for name in names.split():
            append(writer, name, length, step=step)


def seen(batches):
    """Here a request's length tells which of its namesakes it is."""
    return [pair for batch in batches for pair in zip(batch.request_ids, batch.lengths, strict=True)]


def resumed(run, state):
    follower = Follower(run, timeout=0)
    follower.load_state_dict(json.loads(json.dumps(state)))
    return follower


@pytest.fixture(params=["as it is", "compacted"])
def tend(request):
    return (lambda run: run.compact()) if request.param == "compacted" else (lambda run: None)


@pytest.mark.parametrize("loader", [RoutingDataset, Follower])
def test_a_loader_leaves_out_what_a_rewind_superseded_unless_asked_for_that_attempt(tmp_path, loader):
    run = new_run(tmp_path)
    write(run, "a", 0), write(run, "b c", 1)
    run.rewind(1)
    write(run, "b", 1, 9)
    run.finish()
    assert seen(loader(run)) == [("a", 6), ("b", 9)]
    assert seen(loader(Lake(tmp_path).run("run", attempt=0))) == [("a", 6), ("b", 6), ("c", 6)]


def test_a_follower_goes_on_through_a_rewind(tend):
    run = new_run()
    write(run, "a", 0), write(run, "b c d", 1)
    batches = iter(Follower(run))
    assert seen(islice(batches, 2)) == [("a", 6), ("b", 6)]
    run.rewind(1)
    write(run, "b c", 1, 9)
    tend(run)
    run.finish()
    assert seen(batches) == [("b", 9), ("c", 9)]


def test_a_followers_state_holds_back_only_the_very_requests_that_it_yielded(tend):
    run = new_run()
    write(run, "a deleted", 0), write(run, "b", 1)
    follower = Follower(run, timeout=0)
    assert ids_of(follower) == ["a", "deleted", "b"]
    run.delete(["deleted"])
    write(run, "deleted", 0, 7)
    tend(run)
    follower = resumed(run, follower.state_dict())
    assert seen(follower) == [("deleted", 7)]
    run.rewind(1)
    write(run, "b", 1)
    tend(run)
    follower = resumed(run, follower.state_dict())
    assert ids_of(follower) == ["b"]
    assert ids_of(resumed(run, follower.state_dict())) == []


def test_a_rollout_that_a_rewind_cut_short_comes_again_only_with_its_new_turn(tend):
    run = new_run()
    tokens, experts, _ = content("a", 12)

    def turn(start, stop, step):
        with run.writer() as writer:
            writer.append("a", tokens[:stop], experts[start : stop - 1], start=start, step=step)
        tend(run)

    turn(0, 5, step=0), turn(4, 9, step=1)
    follower = Follower(run, timeout=0)
    assert seen(follower) == [("a", 9)]
    run.rewind(1)
    assert seen(follower) == []
    turn(4, 12, step=1)
    assert seen(follower) == [("a", 12)]


def test_a_retry_that_hides_the_yielded_segment_is_not_a_new_request(tend):
    run = new_run()
    with run.writer() as earlier:
        append(earlier, "first")
        earlier.flush()
        write(run, "a", 0)
        follower = Follower(run, timeout=0)
        assert ids_of(follower) == ["a", "first"]
        append(earlier, "a", step=0)
    tend(run)
    assert ids_of(follower) == []


def test_a_followers_state_shrinks_with_the_run():
    run = new_run()
    write(run, "a b", 0), write(run, "c", 1)
    follower = Follower(run)
    batches = iter(follower)
    assert ids_of(islice(batches, 1)) == ["a"]
    run.compact(keep_steps=1)
    assert ids_of(islice(batches, 1)) == follower.state_dict()["done"] == ["c"]


@pytest.mark.parametrize("seed", range(2))
def test_a_follower_yields_each_rollout_once_whatever_happens_to_the_run(seed):
    run, draw = new_run(), random.Random(seed)
    write(run, " ".join(f"old{number}" for number in range(200)), 0, 2)  # so that upkeep leaves the oldest part alone
    follower = Follower(run, steps=range(1, 4), timeout=0)
    batches, live, due = iter(follower), {}, set()
    for length in range(2, 40):
        name, step, event = draw.choice("abcdef"), draw.randint(1, 3), draw.random()
        if name not in live:
            write(run, name, step, length)
            live[name] = step, length
            due.add((name, length))
        elif event < 0.8:
            run.delete([name])
            del live[name]
        else:
            run.rewind(step)
            live = {name: kept for name, kept in live.items() if kept[0] < step}
        due &= {(name, length) for name, (_, length) in live.items()}
        if draw.random() < 0.3:
            run.upkeep().close()
        if draw.random() < 0.05:
            state, follower = follower.state_dict(), Follower(run, steps=range(1, 4), timeout=0)
            follower.load_state_dict(state)
            batches = iter(follower)
        if due and draw.random() < 0.4:
            due.remove(*seen(islice(batches, 1)))
    run.finish()
    assert sorted(seen(batches)) == sorted(due)


def test_a_followers_state_of_the_first_release_resumes():
    run = new_run()
    write(run, "a b", 0), write(run, "c", 1)
    state = {"run": "run", "done": ["a", "c"]}
    assert ids_of(resumed(run, state)) == ["b"]
    run.rewind(1)
    write(run, "c", 1)
    assert ids_of(resumed(run, state)) == ["b", "c"]


def test_a_datasets_state_is_refused_once_other_requests_have_its_ids(tend):
    run = new_run()
    write(run, "a b", 0), write(run, "c d", 1)
    datasets = [RoutingDataset(run, 1, steps=step) for step in range(2)]
    assert [ids_of(islice(dataset, 1)) for dataset in datasets] == [["a"], ["c"]]
    run.rewind(1)
    write(run, "c d", 1)
    tend(run)
    again = RoutingDataset(run, 1, steps=0)
    again.load_state_dict(datasets[0].state_dict())
    assert ids_of(again) == ["b"]
    with pytest.raises(InputError, match="other requests with the same ids"):
        RoutingDataset(run, 1, steps=1).load_state_dict(datasets[1].state_dict())


def test_a_dataset_never_yields_a_namesake_of_what_it_chose(tmp_path):
    run = new_run(tmp_path)
    write(run, "a", 0)
    dataset = RoutingDataset(run)
    run.delete(["a"])
    write(run, "a", 0)
    run.compact()
    Lake(tmp_path).gc(grace=0)
    with pytest.raises(NotFoundError, match=r"'a'.* was deleted"):
        list(dataset)


@pytest.mark.parametrize(
    ("shuffle", "fingerprint", "rest"),
    [  # as version 0.1.0 saved them, and went on
        (False, "205a1ff00c6a7918ecb68cf8179c57396ecc9d726791ffde1df332f609622aac", [12, 13, 14, 15, 20, 21, 22, 23]),
        (True, "8c5d9e696975f8daa9701b8e38da3c2e1c1a0846ac665411a3480267b9564e21", [20, 21, 16, 13, 7, 12, 4, 18]),
    ],
)
def test_a_datasets_state_of_the_first_release_resumes_in_that_releases_order(shuffle, fingerprint, rest):
    run = new_run()

    def fill(steps):
        for step in steps:
            write(run, " ".join(f"r{number:02}" for number in range(12 * step, 12 * step + 12)), step)

    def dataset(state):
        loader = RoutingDataset(run, 2, shuffle=shuffle, rank=1, world_size=2, window_tokens=48)
        loader.load_state_dict(state)
        return loader

    fill([0, 1])
    state = {"fingerprint": fingerprint, "epoch": 1, "batches": 2, "worker": 0, "workers": 1}
    begun = ids_of(islice(first := dataset(state), 1))
    assert begun + ids_of(dataset(first.state_dict())) == [f"r{number:02}" for number in rest]
    run.rewind(1)
    fill([1])
    with pytest.raises(InputError, match="same ids"):
        dataset(state)
