"""What a reader with a hot tier is told. The oracle is a reader without one, once all is committed."""

import multiprocessing
import pickle
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import routelake
from routelake import ConflictError, ModelShape, NotFoundError, StorageError
from routelake.capture import WriterProcess
from routelake.lake.read import hot_snapshot
from routelake.lake.write import hot_writer
from tests.lake.common import ODD_TEXTS, SHAPE, calls_to, failing, rows, tokens
from tests.lake.hot_tier.common import answer, append, client_of, keys_of, records_of, until


def assert_rows(routing, experts):
    np.testing.assert_array_equal(routing.experts[:-1], experts)
    assert routing.valid[:-1].all()


@pytest.mark.parametrize("shape", [SHAPE, ModelShape(5, 300, 6, moe_layers=[1, 2, 4])])
def test_before_the_commit_a_request_is_what_the_lake_will_give(lake, shape):
    run = lake.create_run("run", shape)
    cold = routelake.Lake(lake.url).run("run")
    experts = rows(699, shape)
    experts[40:50] = -1
    reads = [{}, {"layers": [2, 1]}, {"positions": slice(-3, None)}, {"positions": slice(30, 600), "layers": []}]
    with run.writer(batch_age=3600) as writer:
        writer.annotate("a", reward=0.5)
        tags = {"step": 3, "group": 7, "labels": {"é": "🙂"}, "episode": "e", "finish_reason": "stop"}
        per_token = {"logprobs": -np.arange(690.0), "policy_version": np.arange(699) // 100}
        writer.append("a", tokens(700), experts, prompt_tokens=10, **tags, **per_token)
        assert run.get("a", timeout=60).annotations == {"reward": 0.5}
        early = [answer(run, "a", **read) for read in reads]
        assert answer(cold, "a") is NotFoundError
    assert early == [answer(cold, "a", **read) for read in reads] == [answer(run, "a", **read) for read in reads]


def test_any_id_is_a_key_and_a_request_may_have_no_rows(run, writer):
    written = {name: append(writer, name, 1 + seed, seed) for seed, name in enumerate(ODD_TEXTS)}
    for routing in run.get_many(ODD_TEXTS):
        assert_rows(routing, written[routing.request_id])


def test_another_process_gets_it_from_a_writers_process_and_so_does_a_fork(run, lake, master, cold):
    script = "import routelake, sys; print(routelake.Lake(sys.argv[1]).run('run').get('a').experts.tolist())"
    with WriterProcess(run, batch_age=3600) as writer:
        experts = append(writer, "a")
        command = ["env", f"ROUTELAKE_HOT_TIER={master.url}", sys.executable, "-c", script, lake.url]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert printed.startswith(str(experts.tolist())[:-1])
        plans = run.locate(["a"])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert_rows(pool.apply(routelake.fetch, [plans])[0], experts)
        assert_rows(run.get("a"), experts)
        assert cold.request_ids() == []
    assert_rows(cold.get("a"), experts)


def test_after_the_commit_its_rows_still_come_from_the_tier(lake):
    run = lake.create_run("shared", SHAPE, share_prefixes=True)
    with run.writer() as writer:
        for name, num_tokens in (("a", 300), ("b", 300), ("a", 500)):  # a shared prefix, and a turn that is cut
            append(writer, name, num_tokens, prompt_tokens=200, group="g")
            writer.flush()
    with calls_to(lake) as calls:
        found = [answer(run, name) for name in "ab"]
    assert not [key for _, key, _ in calls if key.startswith("tokens/")]
    assert found == [answer(routelake.Lake(lake.url).run("shared"), name) for name in "ab"]


def test_a_waiting_reader_wakes_when_the_request_is_put(run, writer):
    appending = threading.Timer(0.1, append, [writer, "a"])
    appending.start()
    assert_rows(run.get("a", timeout=60), rows(5))
    appending.join()


def test_a_record_that_comes_after_its_index_is_waited_for(run, writer, monkeypatch):
    client, may_put = writer._hot._client, threading.Event()
    put = client.put
    monkeypatch.setattr(client, "put", lambda objects: may_put.wait() and put(objects))
    writer.append("a", tokens(6), rows(5))
    until(lambda: records_of(run, "a"))
    assert answer(run, "a") is NotFoundError
    threading.Timer(0.1, may_put.set).start()
    assert_rows(run.get("a", timeout=60), rows(5))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_new_commit_comes_from_the_tier_unless_its_copy_is_damaged(lake, run, cold, writer, damaged):
    experts = append(writer, "a")
    writer.flush()
    [landed] = cold._snapshot().state.commits
    copy = keys_of(run).commit(landed.writer, landed.sequence)
    until(lambda: all(client_of(run).has([copy])))
    if damaged:
        [data] = client_of(run).get([copy])
        assert client_of(run).replace({copy: data[:100] + bytes([data[100] ^ 1]) + data[101:]})
    with calls_to(lake) as calls:
        assert_rows(run.get("a"), experts)
    assert [key.split("/")[0] for method, key, _ in calls if method == "get"] == ["commits"] * damaged

    writer.annotate("a", reward=1.0)
    writer.flush()
    lake._store.delete([run._manifest.keys.commit(landed.writer, landed.sequence)])
    assert not run.verify().ok


def test_a_new_commit_of_a_committed_grandparent_counts(run, cold, writer):
    with cold.writer() as other:
        other.append("parent", tokens(8), rows(7)[4:], start=4, parent="grandparent")
    append(writer, "child", 10, start=6, parent="parent")
    assert not run.get("child").complete
    with cold.writer() as other:
        other.append("grandparent", tokens(6), rows(5))
    assert run.get("child").valid[:-1].all()


def test_a_read_that_is_too_large_to_fetch_ahead_gives_the_same(run, writer, monkeypatch):
    monkeypatch.setattr(hot_snapshot, "_PREFETCH_BYTES", 0)
    first, _ = append(writer, "a", 6), append(writer, "a", 10, seed=1)
    client_of(run).remove(records_of(run, "a")[1:])
    assert_rows(run.get("a"), first)


def test_the_docs_example_runs(master, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs" / "hot-tier.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].split("```")[0].replace("mooncake://127.0.0.1:50051", master.url))
    assert "2 valid, complete=True" in capsys.readouterr().out


def test_a_later_turn_counts_though_its_writer_has_no_tier(run, cold, writer):
    first = append(writer, "a", 6)
    with cold.writer() as other:
        other.append("a", tokens(10), rows(9, seed=1))
    assert_rows(run.get("a"), np.concatenate([first, rows(9, seed=1)[5:]]))


def test_a_conflict_is_one_before_the_commit_too(run, writer):
    append(writer, "a")
    append(writer, "a", 8, token_ids=tokens(8) + 1)
    assert answer(run, "a") is ConflictError
    assert len(run.segments("a")) == 2


@pytest.mark.parametrize("lost", ["record", "index"])
def test_a_turn_is_not_served_without_the_earlier_one_whose_rows_would_win(run, writer, lost):
    first = append(writer, "a", 6)
    client_of(run).remove(records_of(run, "a") if lost == "record" else [keys_of(run).index("a")])
    append(writer, "a", 10, seed=1)
    assert answer(run, "a") is NotFoundError
    writer.flush()
    np.testing.assert_array_equal(run.get("a").experts[:5], first)


def test_a_branch_takes_its_parents_rows_before_either_is_committed(run, writer):
    parent, child = append(writer, "p", 10), append(writer, "c", 12, seed=1, start=4, parent="p")
    assert_rows(run.get("c"), np.concatenate([parent[:4], child]))


REMOVALS = {
    "id": lambda run: run.delete(["step-1/a"]),
    "prefix": lambda run: run.delete(prefix="step-1/"),
    "steps": lambda run: run.delete(steps=range(1, 2)),
    "rewind": lambda run: run.rewind(1),
}


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("committed", [False, True])
def test_a_removal_by_a_process_without_the_tier_counts(run, cold, writer, removal, committed):
    kept, _ = append(writer, "step-0/a", step=0), append(writer, "step-1/a", step=1)
    if committed:
        writer.flush()
    REMOVALS[removal](cold)
    assert all(client_of(run).has(records_of(run, "step-1/a")))
    assert answer(run, "step-1/a") is NotFoundError
    assert_rows(run.get("step-0/a"), kept)
    cold.compact()
    assert answer(run, "step-1/a") is NotFoundError


@pytest.mark.parametrize("removal", [*REMOVALS, "retention", "run"])
def test_a_removal_frees_the_tiers_memory(lake, run, writer, removal):
    append(writer, "step-1/a", step=1)
    append(writer, "step-10/a", step=10)
    writer.close()
    [gone], [other] = records_of(run, "step-1/a"), records_of(run, "step-10/a")
    others = {"retention": lambda run: run.compact(keep_steps=1), "run": lambda _: lake.delete_run("run")}
    (REMOVALS | others)[removal](run)
    assert client_of(run).has([gone, other]) == [False, removal not in ("rewind", "run")]


def test_retention_is_not_undone(run, cold, writer, lake):
    append(writer, "old", step=0)
    append(writer, "new", step=1)
    writer.flush()
    cold.compact(keep_steps=1)
    lake.gc(grace=0)
    assert all(client_of(run).has(records_of(run, "old")))
    assert answer(run, "old") is NotFoundError
    assert_rows(run.get("new"), rows(5))


@pytest.mark.parametrize("removal", ["id", "rewind"])
def test_an_id_that_is_used_again_gives_only_the_new_request(run, cold, writer, removal):
    append(writer, "step-1/a", step=1)
    writer.flush()
    REMOVALS[removal](cold)
    again = append(writer, "step-1/a", 9, seed=1, token_ids=tokens(9) + 1, step=1, attempt=cold.attempt)
    assert_rows(run.get("step-1/a"), again)


def test_a_run_that_is_made_again_and_a_copy_of_the_lake_see_nothing_of_it(lake, run, master, tmp_path):
    with run.writer(batch_age=3600) as writer:
        append(writer, "a")
        shutil.copytree(lake.url, tmp_path / "copy")
        assert answer(routelake.Lake(tmp_path / "copy", hot_tier=master.url).run("run"), "a") is NotFoundError
    routelake.Lake(lake.url).delete_run("run")
    assert answer(lake.create_run("run", SHAPE), "a") is NotFoundError
    assert answer(run, "a") is NotFoundError


def test_what_a_writer_has_long_failed_to_commit_is_no_longer_served(run, lake, monkeypatch):
    monkeypatch.setattr(hot_writer, "GRACE_SECONDS", 0.0)
    down = failing(lake, lambda method, *_: method == "put" and StorageError("the store is down"))
    with run.writer(batch_age=0) as writer, down:
        append(writer, "a")
        assert answer(run, "a") is NotFoundError
    assert run.get("a").complete


def test_clearing_empties_the_tier_of_a_run_or_of_a_lake_and_loses_nothing(lake, run, writer):
    other = lake.create_run("other", SHAPE)
    with other.writer() as second:
        append(second, "a")
    append(writer, "a")
    lake.clear_hot_tier("run")
    assert (answer(run, "a"), len(records_of(other, "a"))) == (NotFoundError, 1)
    lake.clear_hot_tier()
    writer.flush()
    assert records_of(other, "a") == []
    assert run.get("a").complete and other.get("a").complete


def test_a_plan_outlasts_the_tiers_copy(lake, run, writer):
    committed = append(writer, "a")
    writer.flush()
    parent, child = append(writer, "p", 10), append(writer, "c", 12, seed=1, start=4, parent="p")
    plans = pickle.loads(pickle.dumps(run.locate(["a", "c"])))
    lake.clear_hot_tier()
    with calls_to(lake) as calls:
        assert_rows(routelake.fetch(plans[:1], lake=lake)[0], committed)
    assert all(key.startswith("tokens/") for _, key, _ in calls)
    flushing = threading.Timer(0.3, writer.flush)
    flushing.start()
    assert_rows(routelake.fetch(plans)[1], np.concatenate([parent[:4], child]))
    flushing.join()


def test_a_plan_never_gives_a_later_request_of_the_same_id(run, writer):
    append(writer, "a")
    plans = run.locate(["a"])
    writer.flush()
    run.delete(["a"])
    append(writer, "a", seed=1)
    writer.flush()
    assert routelake.fetch(plans, missing_ok=True) == [None]


def test_a_run_of_format_version_1_works_without_the_tier_and_says_so(master, tmp_path, caplog):
    shutil.copytree(Path(__file__).parents[1] / "data" / "version-1", tmp_path / "old")
    run = routelake.Lake(tmp_path / "old", hot_tier=master.url).runs()[0]
    with run.writer() as writer:
        writer.append("new", tokens(6), rows(5, run.shape))
    assert run.get("new").complete
    assert "routelake upgrade" in caplog.text


@pytest.mark.parametrize("seed", range(2))
def test_in_random_histories_the_tier_gives_what_the_lake_gives_after_the_flush(lake, seed):
    """With the tier whole the two are equal. After a loss, it gives the request as it was after an earlier append."""
    run, draw = lake.create_run("run", SHAPE, share_prefixes=True), random.Random(seed)
    cold, mirror = routelake.Lake(lake.url).run("run"), routelake.Lake(lake.url).create_run("mirror", SHAPE)
    attempt = 0
    with run.writer(batch_age=3600) as writer, mirror.writer() as mirrored:
        for step in range(12):
            history, is_whole = {name: [answer(cold, name)] for name in "abc"}, True
            for _ in range(draw.randint(1, 3)):
                name, length = draw.choice("abc"), draw.choice([70, 140, 210])
                options = {"start": draw.choice([0, 0, 69]), "step": step, "attempt": attempt}
                experts = append(writer, name, length, draw.randrange(3), **options)
                mirrored.append(name, tokens(length), experts, **options)
                mirrored.flush()
                history[name].append(answer(mirror, name))
                if draw.random() < 0.3:
                    client_of(run).remove([draw.choice([*records_of(run, name), keys_of(run).index(name)])])
                    is_whole = False
            early = {name: answer(run, name) for name in "abc"}
            writer.flush()
            for name, states in history.items():
                assert early[name] in (states[-1:] if is_whole else states)
                assert answer(run, name) == answer(cold, name) == states[-1]
            action, name = draw.choice(["delete", "rewind", "expire", None]), draw.choice("abc")
            for each in (cold, mirror):
                if action == "delete":
                    each.delete([name])
                elif action == "rewind":
                    attempt = each.rewind(step)
                elif action == "expire":
                    each.compact(keep_steps=2)
