import shutil
from pathlib import Path

import pytest

import routelake
from routelake import StorageError
from routelake.cli.commands import upkeep
from routelake.lake.store.files import FolderStore
from tests.lake.common import SHAPE, files_in
from tests.lake.upkeep.common import steps_of, write


@pytest.fixture
def lake(tmp_path):
    lake = routelake.Lake(tmp_path / "lake")
    for name in ("one", "two"):
        write(lake.create_run(name, SHAPE, buckets=1), range(3))
    return lake


def test_one_pass_tends_all_runs_but_a_damaged_one_and_runs_shows_how_it_went(routelake_cli, lake):
    lake.create_run("deleted", SHAPE).finish()
    lake.delete_run("deleted")
    files_in(lake.url, "commits/run=one")[0].write_bytes(b"damaged")
    lake.run("two").rewind(3)
    ended = routelake_cli("upkeep", lake.url, "--once", "--keep-steps", 2, "--keep-for", "48h", "--grace", 0)
    assert (ended.status, "run 'one'" in ended.err, "1 requests dropped" in ended.out) == (1, True, True)
    assert steps_of(lake.run("two")) == [1, 2]
    assert not [path for path in files_in(lake.url, "commits/run=deleted") if path.stat().st_size]
    nbytes = sum(path.stat().st_size for path in files_in(lake.url) if "run=two" in path.parts)
    assert f" {nbytes} 1 2 steps, 48h 20" in " ".join(routelake_cli("runs", lake.url).out.split())


def test_the_loop_outlives_an_outage_says_so_once_and_finds_new_runs(routelake_cli, lake, monkeypatch):
    def down(*_):
        raise StorageError("the store is down")

    def between_passes(_):
        if not events:
            raise SystemExit(0)
        events.pop(0)()

    working = FolderStore.list_names
    events = [
        lambda: monkeypatch.setattr(FolderStore, "list_names", down),
        lambda: None,
        lambda: (monkeypatch.setattr(FolderStore, "list_names", working), write(lake.create_run("new", SHAPE), [0, 1])),
    ]
    monkeypatch.setattr(upkeep, "sleep", between_passes)
    ended = routelake_cli("upkeep", lake.url, "--keep-steps", 1)
    assert (ended.err.count("the store is down"), steps_of(lake.run("new"))) == (1, [1])


def test_mistakes_get_one_line_and_drop_nothing(routelake_cli, lake):
    for arguments, message in [
        (("--keep-for", "48"), "--keep-for must be a time with a unit"),
        (("--keep-bytes", "2T"), "--keep-bytes must be a size"),
        (("--keep-steps", 0), "--keep-steps must be at least 1"),
        (("--every", "0s"), "--every must be more than 0"),
        (("--grace", "soon"), "--grace must be a time"),
        (("--run", "typo"), "there is no run 'typo'"),
    ]:
        ended = routelake_cli("upkeep", lake.url, "--once", *arguments)
        assert (ended.status, ended.err.count("\n"), message in ended.err) == (1, 1, True), ended.err
    assert steps_of(lake.run("one")) == [0, 1, 2]


def test_a_released_run_keeps_its_kind_of_checkpoint_until_it_is_upgraded(routelake_cli, tmp_path):
    lake = routelake.Lake(shutil.copytree(Path(__file__).parents[1] / "lake/data/version-1", tmp_path / "old"))
    query = "SELECT run, request_id, position, layer, expert FROM routing ORDER BY ALL"
    before = routelake.connect(lake).sql(query).fetchall()
    for has_parts in (False, True):
        assert routelake_cli("upkeep", lake.url, "--once", "--grace", 0).status == 0
        assert routelake.connect(lake).sql(query).fetchall() == before
        for run in lake.runs():
            assert (bool(run._snapshot().state.checkpoint.head.parts), run.verify().ok) == (has_parts, True)
            run.upgrade()
