"""The format can grow: a copy of the package gets a made-up next version, in versions.py alone."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import routelake
from routelake.lake.format.versions import NEWEST, VERSION_1, VERSION_2
from tests.lake import oracle, version_2
from tests.lake.common import SHAPE, files_in, put
from tests.lake.version_1 import FOLDER, REQUESTS

NEXT_VERSION = """
NEWEST = VERSIONS[max(VERSIONS) + 1] = NEWEST.next(
    kinds=["note"], entry={"colour": pa.string()}, head={"era": pa.int32()}, rollup={"era": pa.int32()}
)
"""
LATER_RELEASE = """
import sys

import pytest

import routelake
from routelake.lake.write.committer import Committer
from tests.lake import oracle
from tests.lake.common import SHAPE, put
from tests.lake.version_1 import REQUESTS

lake = routelake.Lake(sys.argv[1])
old, new = lake.run("narrow"), lake.create_run("new", SHAPE)
oracle.assert_reads_equal(old, REQUESTS["narrow"])
note = {"kind": "note", "colour": "red"}
Committer(new._store, new._manifest).commit_alone([note])
assert new._snapshot().state.everything.live["colour"].to_pylist() == ["red", None]
for entry, lacking in [(note, "colour, note"), (note | {"kind": "finish"}, "colour")]:
    with pytest.raises(routelake.InputError, match=f"format version 1 cannot hold {lacking}:"):
        Committer(old._store, old._manifest).commit_alone([entry])

for run in (old, new):
    for request_id in ("compacted", "deleted"):
        put(run, request_id, step=9)
    run.delete(["deleted"])
    run.compact()
    lake.gc(grace=0)
    put(run, "recent", step=9)
    assert run.verify().ok
load = routelake.connect(lake).sql("SELECT run, sum(tokens) FROM expert_load WHERE step = 9 GROUP BY ALL ORDER BY ALL")
assert load.fetchall() == [("narrow", 40), ("new", 60)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The released lake, after the later release has added to its run `narrow`, and made a run `new`."""
    root = tmp_path_factory.mktemp("later")
    shutil.copytree(Path(routelake.__file__).parent, root / "routelake")
    (root / "tests").symlink_to(Path(__file__).parents[2])
    with (root / "routelake/lake/format/versions.py").open("a") as versions:
        versions.write(NEXT_VERSION)
    lake = shutil.copytree(FOLDER, root / "lake")
    subprocess.run([sys.executable, "-c", LATER_RELEASE, lake], cwd=root, check=True)
    return lake


def columns_in(folder, run):
    paths = [path for area in ("commits", "checkpoints", "expert_load") for path in files_in(folder, f"{area}/{run}")]
    return {tuple(pq.read_schema(path).names) for path in paths}


def test_each_run_is_written_in_its_own_version(folder):
    assert columns_in(folder, "run=narrow") == columns_in(FOLDER, "run=narrow")
    assert {names[-1] for names in columns_in(folder, "run=new")} == {"colour", "era"}
    manifests = [json.loads(path.read_text()) for path in files_in(folder, "runs")]
    assert [manifest["format_version"] for manifest in manifests] == [1, NEWEST.number + 1, 1]


def test_this_release_reads_the_older_runs_of_that_lake_and_says_why_not_the_newer(folder, caplog):
    lake = routelake.Lake(folder)
    assert [(run.name, run.verify().ok) for run in lake.runs()] == [("narrow", True), ("wide", True)]
    assert f"has format version {NEWEST.number + 1}" in caplog.text
    assert lake.run("narrow").request_ids() == sorted([*REQUESTS["narrow"], "compacted", "recent"])
    oracle.assert_reads_equal(lake.run("wide"), REQUESTS["wide"])


def test_version_1_is_as_it_was_released():
    stored = {"entry": "commits/run=wide/*/*", "head": "commits/run=narrow/*.parquet", "rollup": "expert_load/*/*"}
    for name, pattern in stored.items():
        assert getattr(VERSION_1, name) == pq.read_schema(next(FOLDER.glob(pattern))), name
    manifest = (FOLDER / "runs/run=wide/run.json").read_bytes()
    assert routelake.Lake(FOLDER).run("wide")._manifest.encode() == manifest


def test_version_2_is_as_it_was_released():
    stored = {
        "entry": "commits/run=job/*/*",
        "head": "commits/run=job/*-checkpoint-*",
        "rollup": "expert_load/run=job/*",
    }
    for name, pattern in stored.items():
        assert getattr(VERSION_2, name) == pq.read_schema(next(version_2.FOLDER.glob(pattern))), name
    manifest = (version_2.FOLDER / "runs/run=job/run.json").read_bytes()
    assert routelake.Lake(version_2.FOLDER).run("job")._manifest.encode() == manifest


def test_a_commit_that_lacks_a_column_of_version_1_is_damaged(tmp_path):
    put(run := routelake.Lake(tmp_path).create_run("run", SHAPE), "a")
    [path] = files_in(tmp_path, "commits")
    pq.write_table(pq.ParquetFile(path).read().drop_columns("missing"), path)
    with pytest.raises(routelake.FormatError, match=r"is damaged.*missing"):
        run.get("a")
