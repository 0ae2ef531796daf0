"""A run that is damaged, of a newer format or just deleted costs only itself."""

import json

import pytest

from routelake import FormatError, Lake, RouteLakeError, StorageError
from routelake.lake.internal import read_runs, snapshot_of
from tests.lake.common import SHAPE, failing, files_in, flip, put, watched

SPOIL = {
    "newer": lambda folder: (folder / "runs/run=bad/run.json").write_text(json.dumps({"format_version": 99})),
    "manifest": lambda folder: (folder / "runs/run=bad/run.json").write_text("{}"),
    "commit": lambda folder: flip(files_in(folder, "commits/run=bad")[0], 50),
}


@pytest.fixture
def lake(tmp_path):
    lake = Lake(tmp_path)
    for name in ("bad", "good"):
        for request_id in "ab":
            put(lake.create_run(name, SHAPE, buckets=1), request_id)
    return lake


@pytest.mark.parametrize("spoil", SPOIL)
def test_the_other_runs_are_read_and_a_warning_names_the_bad_one(lake, tmp_path, spoil, caplog):
    SPOIL[spoil](tmp_path)
    assert [snapshot.manifest.name for snapshot in read_runs(lake, snapshot_of).warned()] == ["good"]
    assert "run 'bad' is left out" in caplog.text
    assert [run.name for run in lake.runs()] == (["bad", "good"] if spoil == "commit" else ["good"])


def test_a_run_that_is_deleted_meanwhile_is_left_out_and_is_no_failure_of_gc(lake):
    def delete_once(method, key, _):
        if (method, key) == ("get", "runs/run=bad/run.json") and "bad" in [run.name for run in other.runs()]:
            other.delete_run("bad")

    other = Lake(lake.url)
    with watched(lake, delete_once):
        assert list(read_runs(lake, snapshot_of).found) == ["good"]
        other.create_run("bad", SHAPE)
        assert lake.gc().files == ()


def test_an_outage_does_not_pass_for_a_smaller_lake(lake):
    with failing(lake, lambda _, key, *rest: "run=bad" in key and StorageError("down")), pytest.raises(StorageError):
        lake.runs()


@pytest.mark.parametrize("spoil", SPOIL)
def test_upkeep_of_all_runs_goes_on_past_a_bad_one_and_then_fails(lake, tmp_path, spoil, routelake_cli):
    SPOIL[spoil](tmp_path)
    for command, done in [
        (["verify"], "Run 'good': 6 files checked, 0 damaged"),
        (["compact"], "Run 'good': 2 commits into the checkpoint"),
        (["gc", "--grace", 0], "Removed 8 files"),
    ]:
        ended = routelake_cli(*command, tmp_path)
        assert (ended.status, done in ended.out, "run 'bad'" in ended.err) == (1, True, True), ended
    assert [len(files_in(tmp_path, f"tokens/run={name}")) for name in ("bad", "good")] == [2, 1]


def test_gc_raises_only_after_it_has_done_the_other_runs(lake, tmp_path):
    SPOIL["commit"](tmp_path)
    lake.run("good").compact()
    with pytest.raises(RouteLakeError, match="run=bad") as raised:
        lake.gc(grace=0)
    assert (type(raised.value), len(files_in(tmp_path, "tokens/run=good"))) == (FormatError, 1)
