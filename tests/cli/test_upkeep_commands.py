import pytest

import routelake
from tests.lake.common import SHAPE, files_in, put


@pytest.fixture
def run(tmp_path):
    run = routelake.Lake(tmp_path).create_run("[b]r\x1b", SHAPE, buckets=1, model="m")
    for step in range(4):
        put(run, f"s{step}", step=step)
    return run


def test_runs_shows_names_as_text(routelake_cli, run, tmp_path):
    assert routelake_cli("runs", tmp_path).out.splitlines()[-1].split()[:7] == [
        r"[b]r\x1b",
        "m",
        "3",
        "8",
        "2",
        "4",
        "24",
    ]


def test_delete_compact_and_gc_free_the_space_and_dry_runs_do_not(routelake_cli, run, tmp_path):
    steps = [
        (("delete", tmp_path, "--run", run.name, "--steps", "3-"), "Would delete 1 requests", "Deleted 1 requests"),
        (
            ("compact", tmp_path, "--run", run.name, "--keep-steps", 2),
            "(dry run)",
            "3 token files into 1, 1 requests dropped",
        ),
        (("gc", tmp_path, "--grace", 0), "Would remove 21 files", "Removed 21 files"),
    ]
    for command, planned, done in steps:
        before = files_in(tmp_path)
        assert planned in routelake_cli(*command, "--dry-run").out
        assert files_in(tmp_path) == before
        assert done in routelake_cli(*command).out
    assert run.request_ids() == ["s1", "s2"]
    assert "with its 2 requests" in routelake_cli("delete", tmp_path, "--run", run.name, "--whole-run", "--dry-run").out
    routelake_cli("delete", tmp_path, "--run", run.name, "--whole-run")
    routelake_cli("gc", tmp_path, "--grace", 0)
    assert files_in(tmp_path, "tokens") == []


def test_verify_exits_with_1_on_damage_and_names_the_file_and_the_request(routelake_cli, run, tmp_path):
    assert routelake_cli("verify", tmp_path).status == 0
    lost = files_in(tmp_path, "tokens")[2]
    lost.unlink()
    ended = routelake_cli("verify", tmp_path)
    assert (ended.status, lost.name in ended.out, "request 's2'" in ended.out) == (1, True, True)


def test_runs_names_a_damaged_checkpoint_in_one_line(routelake_cli, run, tmp_path):
    run.compact()
    [path] = files_in(tmp_path, "checkpoints")
    path.write_bytes(b"")
    ended = routelake_cli("runs", tmp_path)
    assert (ended.status, ended.err.count("\n"), f"{path.name} is damaged" in ended.err) == (1, 1, True), ended.err


def test_mistakes_get_one_line_and_delete_nothing(routelake_cli, run, tmp_path):
    for command, message in [
        (("delete", tmp_path, "--run", run.name), "or else --whole-run"),
        (("delete", tmp_path, "--run", run.name, "--whole-run", "--prefix", "s"), "or else --whole-run"),
        (("delete", tmp_path, "--run", run.name, "--prefix", ""), "must not be empty"),
        (("delete", tmp_path, "--run", "other", "--whole-run"), "there is no run 'other'"),
        (("compact", tmp_path, "--keep-steps", 1), "needs --run"),
        (("verify", tmp_path / "typo"), "there are no runs in"),
        (("coactivation", tmp_path, "--run", run.name, "--layer", 9), "layer 9"),
    ]:
        ended = routelake_cli(*command)
        assert (ended.status, ended.err.count("\n"), message in ended.err) == (1, 1, True), ended.err
    assert len(run.request_ids()) == 4
