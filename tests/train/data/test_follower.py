import threading
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from routelake import InputError
from routelake.lake.internal import Snapshot
from routelake.train import Follower
from tests.train.samples import append, content, ids_of, new_run

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes|set_vital)")


def write(run, names, **options):
    """A request's group is the first letter of its id."""
    with run.writer() as writer:
        for name in names.split():
            append(writer, name, **{"group": name[0], **options})


def test_it_waits_for_each_commit_and_ends_when_the_run_is_finished(lake_url):
    run, turn = new_run(lake_url), threading.Semaphore(1)

    def rollouts():
        for names in ("a1 a2", "b1 b2", "c1"):
            turn.acquire(timeout=60)
            write(run, names)
        run.finish()

    thread = threading.Thread(target=rollouts)
    thread.start()
    follower, seen = Follower(run, 2, timeout=60), []
    for batch in follower:
        seen.append(batch.request_ids)
        assert batch.experts[0, :5].tolist() == content(batch.request_ids[0], 6)[1].tolist()
        turn.release()
    thread.join()
    assert (seen, follower.timed_out) == ([("a1", "a2"), ("b1", "b2"), ("c1",)], False)


def test_a_request_comes_once_and_only_when_it_is_complete():
    run = new_run()
    tokens, experts, _ = content("a1", 9)
    follower = Follower(run, timeout=0)
    with run.writer() as writer:
        writer.append("a1", tokens[:7], experts[3:6], start=3)  # from the decode node
    assert (ids_of(follower), follower.timed_out) == ([], True)
    with run.writer() as writer:
        writer.append("a1", tokens[:4], experts[:3], final=False)
    [batch] = follower
    assert batch.experts[0, :6].tolist() == experts[:6].tolist()
    with run.writer() as writer:
        writer.append("a1", tokens, experts[6:], start=6)
    assert ids_of(follower) == []


def test_groups_come_whole_and_those_left_short_are_reported(caplog):
    run = new_run()
    batches = iter(Follower(run, group_size=3))
    write(run, "a1 b1 b2 b3 c1")
    assert next(batches).request_ids == ("b1", "b2", "b3")
    write(run, "a2")
    write(run, "a3 c2")
    run.finish()
    assert [batch.request_ids for batch in batches] == [("a1", "a2", "a3")]
    assert "2 requests are left out" in caplog.text


def test_a_group_with_one_stale_turn_is_skipped_whole_even_if_it_had_arrived():
    run = new_run()
    write(run, "a1 a2", step=0, policy_version=1)
    write(run, "b1 b2", step=1, policy_version=1)
    write(run, "c1", step=2, policy_version=1, final=False)
    write(run, "c1 c2 d1 d2", step=2, policy_version=2)
    write(run, "e1 e2", step=3)
    run.finish()
    follower, seen = Follower(run, group_size=2), []
    for batch in follower:
        seen += batch.request_ids
        follower.min_policy_version = 2
    assert (seen, follower.num_stale) == (["a1", "a2", "d1", "d2", "e1", "e2"], 4)


@pytest.mark.parametrize("option", [{"annotations": ["reward"]}, {"where": "annotations['reward'] >= 0"}])
def test_a_request_waits_for_its_reward(option):
    run = new_run()
    write(run, "a1 a2")
    batches = iter(Follower(run, timeout=60, **option))
    for name, reward in [("a2", 0.5), ("a1", 1.0)]:
        with run.writer() as writer:
            writer.annotate(name, reward=reward)
        batch = next(batches)
        assert (batch.request_ids, batch.annotations) == ((name,), ({"reward": reward},))


def test_requests_whose_reward_never_came_are_reported(caplog):
    run = new_run()
    write(run, "a1 a2 a3")
    batches = iter(Follower(run, annotations=["reward"]))
    for name in ("a1", "a2"):
        with run.writer() as writer:
            writer.annotate(name, reward=1)
        assert next(batches).request_ids == (name,)
    run.finish()
    assert ids_of(batches) == []
    assert "1 requests are left out, which never got all of the annotations ['reward']" in caplog.text


def test_a_time_out_hands_over_the_batch_that_was_filling():
    run = new_run()
    write(run, "a1 a2 a3")
    follower = Follower(run, 2, timeout=0.05)
    assert [batch.request_ids for batch in follower] == [("a1", "a2"), ("a3",)]
    assert follower.timed_out


def test_conflicts_are_skipped_and_deletes_and_compaction_lose_no_other(caplog):
    run = new_run()
    write(run, "a1 b1 c1 d1")
    with run.writer() as writer:
        writer.append("b1", [1] * 9, content("b1", 9)[1], group="b")
    follower = Follower(run)
    batches = iter(follower)
    assert next(batches).request_ids == ("a1",)
    run.delete(["c1"])
    assert next(batches).request_ids == ("d1",)
    write(run, "e1")
    run.compact()
    run.finish()
    assert (ids_of(batches), follower.num_conflicts) == (["e1"], 1)
    assert "'b1' disagree" in caplog.text


def test_a_look_does_not_go_over_the_requests_already_yielded(monkeypatch):
    run = new_run()
    write(run, "a1 a2")
    batches = iter(Follower(run, 2))
    next(batches)
    asked, lookup = [], Snapshot.lookup
    monkeypatch.setattr(Snapshot, "lookup", lambda snapshot, ids: (asked.extend(ids), lookup(snapshot, ids))[1])
    monkeypatch.delattr(Snapshot, "merged")
    write(run, "b1 b2")
    assert next(batches).request_ids == ("b1", "b2")
    assert set(asked) == {"b1", "b2"}


def test_a_look_does_not_go_over_the_share_of_other_ranks(monkeypatch):
    run = new_run()
    write(run, " ".join(f"a{number}" for number in range(20)))
    batches = iter(Follower(run, rank=0, world_size=2))
    own = ids_of(Follower(run, rank=0, world_size=2, timeout=0))
    assert 0 < len(own) < 20 and ids_of(islice(batches, len(own))) == own
    asked, lookup = [], Snapshot.lookup
    monkeypatch.setattr(Snapshot, "lookup", lambda snapshot, ids: (asked.extend(ids), lookup(snapshot, ids))[1])
    run.finish()
    assert (ids_of(batches), asked) == ([], [])


def test_a_look_does_not_go_over_the_backlog_even_after_a_compaction(monkeypatch):
    run = new_run()
    write(run, "a1 a2 a3 a4", step=0)
    batches = iter(Follower(run))
    next(batches)
    asked, lookup = [], Snapshot.lookup
    write(run, "b1", step=1)
    run.compact()
    monkeypatch.setattr(Snapshot, "lookup", lambda snapshot, ids: (asked.extend(ids), lookup(snapshot, ids))[1])
    assert (next(batches).request_ids, set(asked)) == (("a2",), {"a2", "b1"})


def test_ranks_that_are_given_share_whole_groups():
    run, names = new_run(), [f"{group}{number}" for group in "abcdefgh" for number in range(2)]
    write(run, " ".join(names))
    run.finish()
    shares = [ids_of(Follower(run, group_size=2, rank=rank, world_size=2)) for rank in range(2)]
    assert all(shares) and sorted(shares[0] + shares[1]) == names


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_with_what_it_had_not_handed_over(tmp_path, workers):
    run = new_run(tmp_path)
    write(run, "a1 a2 b1 b2 c1")
    loader = StatefulDataLoader(Follower(run, timeout=0), batch_size=None, num_workers=workers)
    assert ids_of(islice(loader, 2)) == ["a1", "a2"]
    write(run, "d1")
    run.finish()
    resumed = StatefulDataLoader(Follower(run), batch_size=None, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert ids_of(resumed) == ["b1", "b2", "c1", "d1"]


def test_a_worker_sees_the_policy_version_rise(tmp_path):
    run = new_run(tmp_path)
    follower = Follower(run, timeout=60)
    batches = iter(DataLoader(follower, batch_size=None, num_workers=1))
    follower.min_policy_version = 5
    write(run, "a1", policy_version=4)
    write(run, "b1", policy_version=5)
    run.finish()
    assert ids_of(batches) == ["b1"]


def test_bad_input_is_named():
    run = new_run()
    with pytest.raises(InputError, match="where="):
        Follower(run, where="no_such_column")
    with pytest.raises(InputError, match="annotations must be a list"):
        Follower(run, annotations="reward")
    with pytest.raises(InputError, match=r"Lake\.run"):
        Follower("run")
    with pytest.raises(InputError, match="not that of a follower"):
        Follower(run).load_state_dict({"run": "another", "done": []})
    write(run, "a1", group=None)
    with pytest.raises(InputError, match="'a1' has no group"):
        list(Follower(run, group_size=2, timeout=0))
