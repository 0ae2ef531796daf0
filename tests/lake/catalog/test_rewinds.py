"""A job that restarts from a checkpoint."""

import pickle

import numpy as np
import pytest

from routelake import FormatError, InputError, Lake, NotFoundError, StorageError
from routelake.lake.write import attempts
from tests.lake.common import SHAPE, calls_to, failing, files_in, left_in_a_spool, outage, put, rows, tokens, watched
from tests.lake.format.test_format import DOCS, examples


@pytest.fixture
def run(lake):
    """Steps 0 to 3, each with a request, its reward and a loss."""
    run = lake.create_run("run", SHAPE, buckets=1)
    with run.writer() as writer:
        for step in range(4):
            writer.append(f"s{step}", tokens(6), rows(5, seed=step), step=step)
            writer.annotate(f"s{step}", reward=step)
            writer.log(step, loss=step)
    return run


@pytest.fixture(params=["as written", "compacted"])
def settle(request, lake):
    def compact():
        lake.run("run").compact()
        lake.gc(grace=0)

    return compact if request.param == "compacted" else lambda: None


def metrics(run):
    return [tuple(row.values()) for row in run._snapshot().state.metrics.to_pylist()]


def test_a_rewind_frees_the_ids_and_keeps_the_abandoned_attempt_readable(lake, run, settle):
    settle()
    assert (run.attempt, run.rewind(2), lake.run("run").attempt) == (0, 1, 1)
    with run.writer() as writer:
        writer.append("s2", tokens(4) + 50, rows(3, seed=9), step=2)
        writer.log(2, loss=9)
    settle()
    assert run.request_ids() == ["s0", "s1", "s2"]
    assert [routing.annotations for routing in run.get_many(["s1", "s2"])] == [{"reward": 1}, {}]
    np.testing.assert_array_equal(run.get("s2").experts[:-1], rows(3, seed=9))
    assert metrics(run) == [(0, 0, "loss", 0), (0, 1, "loss", 1), (1, 2, "loss", 9)]

    abandoned = pickle.loads(pickle.dumps(lake.run("run", attempt=0)))
    assert (abandoned.attempt, abandoned.finished, abandoned.request_ids()) == (0, True, ["s0", "s1", "s2", "s3"])
    np.testing.assert_array_equal(abandoned.get("s2").experts[:-1], rows(5, seed=2))
    assert abandoned.get("s2").annotations == {"reward": 2}
    assert metrics(abandoned) == [(0, step, "loss", step) for step in range(4)]
    assert run.verify().ok


def test_a_rewind_reads_no_commit_and_writes_one_file(lake, run):
    with calls_to(lake) as calls:
        run.rewind(2)
    assert [(method, key.partition("/")[0]) for method, key, _ in calls] == [
        ("get", "runs"),
        ("list_names", "commits"),
        ("put_if_absent", "commits"),
    ]


def test_a_paused_rollout_keeps_its_first_part_and_loses_the_reward_of_the_whole(run, settle):
    first = put(run, "paused", 4, step=1, final=False)
    put(run, "paused", 9, start=3, step=2)
    with run.writer() as writer:
        writer.annotate("paused", reward=1)
        writer.annotate("never routed", reward=1)
    settle()
    run.rewind(2)
    assert (run.get("paused").num_tokens, run.get("paused").complete) == (4, False)
    rest = put(run, "paused", 7, seed=5, start=3, step=2)
    put(run, "never routed", step=2)
    settle()
    assert [routing.annotations for routing in run.get_many(["paused", "never routed"])] == [{}, {}]
    np.testing.assert_array_equal(run.get("paused").experts[:-1], np.concatenate([first, rest]))


def test_no_rewind_reaches_a_segment_without_a_step(run):
    put(run, "evaluation")
    run.rewind(0)
    assert run.request_ids() == ["evaluation"]


def test_a_rewind_to_a_later_step_brings_nothing_back(lake, run):
    run.rewind(1)
    put(run, "again", step=1)
    put(run, "too far", step=3)
    run.rewind(3)
    views = [lake.run("run", attempt=attempt).request_ids() for attempt in (1, 2)]
    assert views == [["again", "s0", "too far"], ["again", "s0"]]


def test_a_straggler_stays_in_its_attempt_and_is_warned(lake, run, monkeypatch, caplog):
    monkeypatch.setattr(attempts, "CHECK_SECONDS", 0)
    with run.writer() as straggler:
        run.rewind(2)
        straggler.append("early", tokens(6), rows(5), step=1)
        straggler.append("told", tokens(6), rows(5), step=2, attempt=1)
        straggler.flush()
        assert not caplog.text
        straggler.append("late", tokens(6), rows(5), step=2)
        straggler.log(2, kl=1)
    assert run.request_ids() == ["early", "s0", "s1", "told"]
    assert [row[1] for row in metrics(run)] == [0, 1]
    assert "late" in lake.run("run", attempt=0).request_ids()
    assert "open the writer after the rewind" in caplog.text


def test_an_annotation_follows_the_attempt_that_its_request_was_given(lake, run, settle, caplog):
    with run.writer() as survivor:
        run.rewind(2)
        survivor.append("s2", tokens(7), rows(6), step=2, attempt=1)
        survivor.annotate("s2", reward=20)
        survivor.flush()
        assert not caplog.text
        put(run, "s3", step=3)
        survivor.annotate("s3", reward=30)  # nothing says that this is not the abandoned rollout's
    settle()
    assert [routing.annotations for routing in run.get_many(["s2", "s3"])] == [{"reward": 20}, {}]
    assert lake.run("run", attempt=0).get("s2").annotations == {"reward": 2}
    assert "To annotate the restarted job's requests, open the writer after the rewind" in caplog.text


def test_an_attempt_that_has_not_begun_is_taken_for_the_newest(run, caplog):
    put(run, "a", step=5, attempt=1)
    assert (run.get("a").attempt, "there is no attempt 1" in caplog.text) == (0, True)
    run.rewind(5)
    assert "a" not in run.request_ids()


@pytest.mark.parametrize("fails", [lambda *_: True, lambda method, _: method == "put_if_absent"])
def test_an_old_spool_stays_in_its_attempt(lake, run, tmp_path, fails):
    def work(writer):
        writer.append("spooled", tokens(6), rows(5), step=4)
        writer.log(4, loss=4)

    folder = left_in_a_spool(lake.url, tmp_path, work, fails)
    run.rewind(4)
    run.writer(spool_folder=folder).close()
    abandoned = lake.run("run", attempt=0)
    assert (len(run.request_ids()), len(abandoned.request_ids())) == (4, 5)
    assert (len(metrics(run)), len(metrics(abandoned))) == (4, 5)


def test_an_old_spool_overrides_no_correction_and_loses_nothing_to_a_namesake(lake, run, tmp_path):
    def give(value):
        def work(writer):
            writer.log(0, loss=value)
            for request_id in ("s1", "s2"):
                writer.annotate(request_id, reward=value)

        return work

    folder = left_in_a_spool(lake.url, tmp_path, give(7))
    with run.writer() as writer:
        writer.log(0, loss=8)
    run.rewind(2)
    put(run, "s2", step=2)
    with run.writer() as writer:
        give(9)(writer)
    run.writer(spool_folder=folder).close()
    abandoned = lake.run("run", attempt=0)
    assert [each.annotations["reward"] for each in (*run.get_many(["s1", "s2"]), abandoned.get("s2"))] == [9, 9, 7]
    assert (metrics(run)[0], metrics(abandoned)[0]) == ((1, 0, "loss", 9), (0, 0, "loss", 8))


def test_a_writer_that_is_opened_in_an_outage_belongs_to_the_attempt_of_that_time(lake, run):
    run.rewind(2)
    with outage(lake):
        writer = run.writer()
    run.rewind(3)
    with writer:
        writer.append("kept", tokens(6), rows(5), step=2)
        writer.append("superseded", tokens(6), rows(5), step=3)
    assert (run.request_ids(), run.get("kept").attempt, run.verify().ok) == (["kept", "s0", "s1"], 1, True)


def test_a_rewind_opens_a_finished_run_again(run, settle):
    run.finish()
    settle()
    run.rewind(4)
    put(run, "s4", step=4)
    settle()
    assert not run.finished
    run.finish()
    settle()
    assert run.finished


def test_each_call_begins_an_attempt_unless_it_names_the_same_launch(lake):
    run = lake.create_run("run", SHAPE)
    launches = [None, None, "job-1", "job-1", "job-2"]
    assert [run.rewind(0, launch=launch) for launch in launches] == [1, 2, 3, 3, 4]
    assert run.rewind(1, launch="job-2") == 5


@pytest.mark.parametrize(
    ("other_step", "attempt", "left"), [(2, 1, ["s0", "s1"]), (1, 2, ["s0"]), (3, 2, ["s0", "s1"])]
)
def test_of_two_rewinds_at_once_both_count(lake, run, other_step, attempt, left):
    others = []

    def overtake(method, *_):
        if method == "list_names" and not others:
            others.append(Lake(lake.url).run("run").rewind(other_step))

    with watched(lake, overtake):
        assert run.rewind(2) == attempt
    assert (others, run.request_ids()) == ([1], left)


def test_a_rewind_whose_reply_is_lost_counts_once(lake, run, monkeypatch):
    put_if_absent = lake._store.put_if_absent
    monkeypatch.setattr(lake._store, "put_if_absent", lambda *arguments: put_if_absent(*arguments) and False)
    assert (run.rewind(2), run.attempt) == (1, 1)


def test_a_rewind_that_died_inside_its_put_is_passed_over(lake, run):
    def error_for(method, key, *data):
        return method == "put_if_absent" and (lake._store.put(key, data[0][:50]) or StorageError("broken"))

    with failing(lake, error_for), pytest.raises(StorageError):
        run.rewind(1)
    assert (run.attempt, len(run.request_ids())) == (0, 4)
    assert (run.rewind(3), len(run.request_ids())) == (2, 3)


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_a_lost_rewind_is_damage_and_not_a_mix_of_two_attempts(lake, run, settle, spoil):
    run.rewind(2)
    put(run, "s2", seed=9, step=2)
    settle()
    [path] = (path for path in files_in(lake.url, "commits") if "attempt" in path.name)
    spoil(path)
    with pytest.raises(FormatError, match=f"{path.name} is missing or cut short"):
        lake.run("run").get("s2")


def test_a_delete_takes_either_live_entries_or_those_that_an_attempt_abandoned(lake, run, settle):
    run.rewind(1)
    put(run, "s1", seed=9, step=1)
    put(run, "s2", seed=9, step=2)
    abandoned = lake.run("run", attempt=0)
    assert (run.delete(["s2"]), abandoned.delete(steps=range(2))) == (1, 1)
    settle()
    assert (run.request_ids(), abandoned.request_ids()) == (["s0", "s1"], ["s0", "s2", "s3"])
    assert [row[1] for row in metrics(abandoned)] == [0, 2, 3]
    assert (run.delete(attempt=0, dry_run=True), run.delete(attempt=0)) == (2, 2)
    settle()
    assert (abandoned.request_ids(), metrics(abandoned)) == (["s0"], [(0, 0, "loss", 0)])
    assert (len(run._snapshot().state.everything.superseded), run.verify().ok) == (0, True)


def test_deleting_an_attempt_brings_back_no_reward_that_a_later_one_gave(run):
    put(run, "long", 4, step=1, final=False)
    put(run, "long", 9, start=3, step=2)
    run.rewind(3)
    with run.writer() as writer:
        writer.annotate("long", reward=1)
    run.rewind(2)
    run.delete(attempt=0)
    assert run.get("long").annotations == {}


def test_the_metric_that_was_flushed_last_counts(run, settle):
    with run.writer() as older:
        older.log(0, kl=1)
        older.flush()
        with run.writer() as newer:
            newer.log(0, kl=2, loss=5)
        settle()
        older.log(0, kl=3)
    settle()
    assert metrics(run)[:2] == [(0, 0, "kl", 3), (0, 0, "loss", 5)]


def test_what_cannot_be_done_is_refused_with_its_cause(lake, run):
    with pytest.raises(NotFoundError, match="no attempt 1: its newest is 0"):
        lake.run("run", attempt=1)
    with pytest.raises(InputError, match="attempt 0 of run 'run' is not abandoned"):
        run.delete(attempt=0)
    for step in (-1, 1.5, None, True):
        with pytest.raises(InputError, match="step must be"):
            run.rewind(step)
    view = lake.run("run", attempt=0)
    for change in (view.writer, view.finish, view.compact, lambda: view.rewind(0)):
        with pytest.raises(InputError, match="without `attempt`"):
            change()
    lake.delete_run("run")
    with pytest.raises(NotFoundError):
        run.rewind(0)


def test_gc_sweeps_the_rewinds_of_a_deleted_run(lake, run):
    run.rewind(2)
    lake.delete_run("run")
    lake.gc(grace=0)
    assert [name.partition("-")[2] for name in lake._store.list_names("commits/run=run/")] == ["deleted"]


def test_the_commands_rewind_and_delete_an_attempt(lake, run, routelake_cli):
    assert "at attempt 1" in routelake_cli("rewind", lake.url, "--run", "run", "--step", 1).out
    assert "Deleted 3 requests" in routelake_cli("delete", lake.url, "--run", "run", "--attempt", 0).out
    assert lake.run("run", attempt=0).request_ids() == ["s0"]


@pytest.mark.parametrize(("step", "what"), [(1, "steps 1 to 3, in 3"), (4, "none")])
def test_a_dry_run_says_what_a_rewind_would_set_aside_and_changes_nothing(lake, run, routelake_cli, step, what):
    before = files_in(lake.url)
    ended = routelake_cli("rewind", lake.url, "--run", "run", "--step", step, "--dry-run")
    assert ended.out == f"Would begin attempt 1 of run 'run' at step {step}, and set aside {what} of its 4 requests.\n"
    assert files_in(lake.url) == before


def test_the_example_of_the_page_on_restarts_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples((DOCS / "restarts.md").read_text())[0], names := {})
    assert names["run"].get("step3").attempt == 1
