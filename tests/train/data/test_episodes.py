"""Choosing episodes, and keeping their requests together."""

import pytest

from routelake.train import Follower, RoutingDataset
from tests.train.samples import append, content, ids_of, new_run


def write(run, names, **options):
    """An id is its group, its episode within that group, and its turn."""
    with run.writer() as writer:
        for name in names.split():
            append(writer, name, **{"group": name[0], "episode": name[:2], **options})


def reward(run, name):
    with run.writer() as writer:
        writer.annotate(name, reward=1)


@pytest.mark.parametrize("loader", [RoutingDataset, Follower])
@pytest.mark.parametrize(("episodes", "expected"), [("a1", ["a1x", "a1y"]), (["b1", 7], ["b1x", "c"])])
def test_requests_are_chosen_by_episode(loader, episodes, expected):
    run = new_run()
    write(run, "a1x a1y a2x b1x")
    write(run, "c", episode=7)
    write(run, "d", episode=None)
    run.finish()
    assert ids_of(loader(run, episodes=episodes)) == expected
    assert ids_of(loader(run, where="episode = 'a2' AND attempt = 0 AND parent IS NULL")) == ["a2x"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_keeps_an_episode_in_one_batch_on_one_rank(shuffle):
    run = new_run()
    write(run, "a1x a2x b1x", step=0)
    write(run, "a1y b1y", step=1)
    write(run, "c d e", episode=None)
    options = {"keep_episodes": True, "shuffle": shuffle, "world_size": 2}
    batches = [batch.request_ids for rank in range(2) for batch in RoutingDataset(run, 1, rank=rank, **options)]
    assert sorted(batches) == [("a1x", "a1y"), ("a2x",), ("b1x", "b1y"), ("c",), ("d",), ("e",)]


def test_groups_that_an_episode_links_stay_together():
    run = new_run()
    write(run, "a1x a2x b1x c1x d1x")
    write(run, "c9x", episode="b1")
    write(run, "c8x", episode="a2")
    dataset = RoutingDataset(run, 1, keep_groups=True, keep_episodes=True)
    assert [sorted(batch.request_ids) for batch in dataset] == [["a1x", "a2x", "b1x", "c1x", "c8x", "c9x"], ["d1x"]]


def test_a_follower_waits_for_an_episodes_reward_and_its_open_requests(caplog):
    run = new_run()
    follower = Follower(run, keep_episodes=True, annotations=["reward"], timeout=0)
    write(run, "a1x a1y b1x c1x")
    write(run, "b1y c1y", final=False)
    assert ids_of(follower) == []
    for name in ("a1y", "b1x", "c1x"):
        reward(run, name)
    assert [batch.request_ids for batch in follower] == [("a1x", "a1y")]
    write(run, "b1y")
    caplog.clear()
    assert [batch.request_ids for batch in follower] == [("b1x", "b1y")]
    assert "1 requests are left out, in episodes with a request that never became complete" in caplog.text


def test_a_followers_group_counts_episodes():
    run = new_run()
    write(run, "a1x a1y b1x b2x")
    batches = iter(Follower(run, group_size=2, keep_episodes=True))
    assert next(batches).request_ids == ("b1x", "b2x")
    write(run, "a2x")
    assert next(batches).request_ids == ("a1x", "a1y", "a2x")


@pytest.mark.parametrize("compacted", [False, True])
def test_a_follower_yields_a_branch_that_its_parents_commit_completes(compacted):
    run = new_run()
    tokens, experts, _ = content("parent", 9)
    write(run, "a1x")
    with run.writer() as writer:
        writer.append("branch", tokens, experts[4:], start=4, parent="parent")
    batches = iter(Follower(run, timeout=60))
    assert next(batches).request_ids == ("a1x",)
    with run.writer() as writer:
        writer.append("parent", tokens[:6], experts[:5], final=False)
    run.finish()
    if compacted:
        run.compact()
    [batch] = batches
    assert (batch.request_ids, batch.experts[0, :8].tolist()) == (("branch",), experts.tolist())
