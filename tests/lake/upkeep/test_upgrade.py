"""Runs of format version 1, before and after `upgrade`."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from routelake import InputError, Lake, NotFoundError
from routelake.lake.format.versions import VERSION_1
from tests.lake import oracle
from tests.lake.common import failing, files_in, put, rows, tokens, watched
from tests.lake.version_1 import EXPIRED, FOLDER, REQUESTS, SHAPES

SHAPE, STORED = SHAPES["narrow"], REQUESTS["narrow"]


class Killed(BaseException):
    pass


@pytest.fixture
def lake(tmp_path):
    lake = Lake(shutil.copytree(FOLDER, tmp_path / "lake"))
    lake.delete_run("wide")
    return lake


def append(writer, request_id, **keywords):
    writer.append(request_id, tokens(6), rows(5, SHAPE), **keywords)


def test_version_1_refuses_the_new_features_at_the_call_and_goes_on(lake):
    run = lake.create_run("narrow", SHAPE, share_prefixes=True)
    assert (run.format_version, run.share_prefixes, run.attempt) == (1, False, 0)
    with run.writer() as writer:
        refused = [lambda: run.rewind(0), lambda: writer.log(0, kl=1), lambda: append(writer, "a", parent="folded")]
        for call in [*refused, lambda: append(writer, "a", episode=0), lambda: append(writer, "a", attempt=1)]:
            with pytest.raises(InputError, match=r"version 1 cannot hold .*`routelake upgrade`"):
                call()
        append(writer, "a", attempt=0)
    assert run.request_ids() == sorted([*STORED, "a"])


def test_an_upgrade_changes_only_the_manifest(lake):
    before = {path: path.read_bytes() for path in files_in(lake.url)}
    run = lake.run("narrow")
    assert [run.upgrade(share_prefixes=True), run.upgrade()] == [True, False]
    assert [path.name for path, data in before.items() if path.read_bytes() != data] == ["run.json"]
    assert [(each.format_version, each.share_prefixes) for each in (run, lake.run("narrow"))] == [(2, True)] * 2
    for _ in ("as it was", "compacted"):
        oracle.assert_reads_equal(lake.run("narrow"), STORED)
        oracle.assert_views_equal(lake.url, SHAPE, STORED, oracle.load(EXPIRED, SHAPE))
        assert run.verify().ok
        run.compact()
        lake.gc(grace=0)


def test_the_notice_is_a_commit_that_release_1_refuses_and_no_upkeep_removes(lake):
    (run := lake.run("narrow")).upgrade()
    put(run, "a")
    run.compact()
    lake.gc(grace=0)
    notice = pq.ParquetFile(Path(lake.url, run._manifest.keys.upgrade_notice)).read()
    assert set(notice["kind"].to_pylist()).isdisjoint(VERSION_1.kinds)
    assert notice["writer"][0].as_py() not in run._snapshot().state.cursors


@pytest.mark.parametrize("calls", range(5))
def test_an_upgrade_that_is_killed_leaves_the_run_whole_and_can_be_repeated(lake, calls):
    run, countdown = lake.run("narrow"), iter(range(calls))
    with failing(lake, lambda *_: next(countdown, None) is None and Killed()), pytest.raises(Killed):
        run.upgrade()
    put(run := lake.run("narrow"), "a")
    run.delete(["a"])
    run.compact()
    oracle.assert_reads_equal(run, STORED)
    run.upgrade()
    assert (run.rewind(9), run.verify().ok) == (1, True)


def test_what_was_open_before_the_upgrade_follows_it(lake):
    reader, compactor, opener = (lake.run("narrow") for _ in range(3))
    with lake.run("narrow").writer() as straggler:
        append(straggler, "before", step=1)
        straggler.flush()
        assert "before" in reader.request_ids()
        (run := lake.run("narrow")).upgrade()
        run.rewind(3)
        append(straggler, "late", step=3)
        append(straggler, "told", step=3, attempt=1)
    put(opener, "fresh", step=3, episode="e")
    for _ in ("as written", "compacted"):
        assert reader.request_ids() == ["before", "continued", "folded", "fresh", "told"]
        assert (reader.get("fresh").attempt, reader.get("fresh").episode) == (1, "e")
        compactor.compact()
    assert ("late" in lake.run("narrow", attempt=0).request_ids(), run.verify().ok) == (True, True)


def test_a_compaction_that_an_upgrade_overtakes_loses_nothing(lake):
    overtaken = []

    def overtake(method, key, _):
        if method == "put" and not overtaken:
            overtaken.append(run := Lake(lake.url).run("narrow"))
            run.upgrade()
            run.rewind(9)
            put(run, "fresh", step=9, episode="e")

    with watched(lake, overtake):
        lake.run("narrow").compact()
    fresh = lake.run("narrow").get("fresh")
    assert (fresh.attempt, fresh.episode) == (1, "e")


def test_an_upgrade_does_not_bring_back_a_deleted_run(lake):
    run = lake.run("narrow")
    deleted_meanwhile = watched(lake, lambda method, *_: "absent" in method and Lake(lake.url).delete_run("narrow"))
    with deleted_meanwhile, pytest.raises(NotFoundError):
        run.upgrade()
    assert lake.runs() == []


def test_the_command_says_what_it_did(lake, routelake_cli):
    said = [routelake_cli("upgrade", lake.url, "--run", "narrow", *flags).out for flags in (["--dry-run"], [], [])]
    assert [text.split()[0] for text in said] == ["Would", "Upgraded", "Run"]
    assert json.loads(Path(lake.url, "runs/run=narrow/run.json").read_text())["format_version"] == 2
    too_late = routelake_cli("upgrade", lake.url, "--run", "narrow", "--share-prefixes")
    assert too_late.status == 1 and "does not share prefixes" in too_late.err
    lake.create_run("sharing", SHAPE, share_prefixes=True)
    assert routelake_cli("upgrade", lake.url, "--run", "sharing", "--share-prefixes").status == 0
