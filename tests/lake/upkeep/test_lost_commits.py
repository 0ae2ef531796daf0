"""A writer's folder is lost, as in a partial copy of a lake."""

import shutil

import pytest

import routelake
from tests.lake.common import SHAPE, files_in, left_in_a_spool, put, rows, tokens


def folders(lake):
    return sorted({path.parent for path in files_in(lake.url, "commits")})


@pytest.mark.parametrize(
    ("commits", "lost", "receipts"), [(1, 2, True), (3, 2, False), (1, 1, False), (1, 0, False), (3, 0, True)]
)
def test_verify_reports_it_and_upkeep_keeps_all_for_the_day_it_is_restored(lake, tmp_path, commits, lost, receipts):
    run = lake.create_run("run", SHAPE)
    for name in "abc":
        with run.writer() as writer:
            for number in range(commits):
                writer.flush()
                writer.append(f"{name}{number}", tokens(6), rows(5))
    if not receipts:  # as after a crash, or from the first release
        shutil.rmtree(tmp_path / "lake/bookkeeping")
    folder = folders(lake)[lost]
    folder.rename(tmp_path / "backup")
    for _ in ("before upkeep", "after it"):
        [problem] = lake.run("run").verify().problems
        assert f"{folder}/0000000000.parquet is missing" in problem.message
        lake.run("run").compact()
        lake.gc(grace=0)
    (tmp_path / "backup").rename(folder)
    assert (len(run.get_many(run.request_ids())), run.verify().ok) == (3 * commits, True)


def test_a_reader_warns_of_a_gap_among_the_writers_and_an_empty_commit_accepts_the_loss(lake, tmp_path, caplog):
    run = lake.create_run("run", SHAPE)
    put(run, "a")
    run.delete(["a"])
    put(run, "b")
    shutil.rmtree(folders(lake)[1])
    shutil.rmtree(tmp_path / "lake/bookkeeping")
    assert lake.run("run").request_ids() == ["a", "b"]
    assert "has lost the commits of a writer" in caplog.text
    [problem] = run.verify().problems
    lake._store.put(problem.message.split()[0].removeprefix(f"{lake.url}/"), b"")
    assert run.verify().ok


def test_a_closed_writers_last_commit_that_is_cut_short_is_damage(lake):
    put(run := lake.create_run("run", SHAPE), "a")
    [commit] = files_in(lake.url, "commits")
    commit.write_bytes(commit.read_bytes()[:200])
    assert [commit.name in problem.message for problem in run.verify().problems] == [True]
    with pytest.raises(routelake.FormatError, match=f"{commit} is damaged"):
        run.request_ids()


def test_a_writer_that_died_before_its_first_commit_has_lost_nothing(lake, tmp_path):
    run = lake.create_run("run", SHAPE)
    put(run, "a")
    left_in_a_spool(
        lake.url, tmp_path, lambda writer: writer.append("b", tokens(6), rows(5)), lambda method, _: "absent" in method
    )
    put(run, "c")
    assert run.verify().ok
    lake.gc(grace=0)
    assert (run.verify().ok, len(files_in(lake.url, "tokens"))) == (True, 2)


def test_gc_leaves_no_gap_where_a_writer_was_killed_inside_its_first_put(lake, tmp_path):
    run = lake.create_run("run", SHAPE)
    writer = run._manifest.keys.next_writer([])
    lake._store.put(f"commits/run=run/{writer}/.routelake-{0:032x}.tmp", b"PAR1")
    put(run, "a")
    assert [key.endswith(".tmp") for key in lake.gc(grace=0).files] == [True]
    assert run.verify().ok
