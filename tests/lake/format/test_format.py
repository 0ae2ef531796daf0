import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import routelake
from routelake.lake.format import commit, deletion, rollup, timeline, token_file
from routelake.lake.format.versions import NEWEST, VERSION_1, VERSION_2
from tests.lake import oracle, version_2
from tests.lake.common import SHAPE, put
from tests.lake.version_1 import EXPIRED, FOLDER, REQUESTS, SHAPES

DOCS = Path(__file__).parents[3] / "docs"
FORMAT = (DOCS / "format.md").read_text()


def examples(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_version_1_lake_opens_whole_and_can_be_kept_up(tmp_path, name):
    lake = routelake.Lake(shutil.copytree(FOLDER, tmp_path / "lake"))
    for other in set(REQUESTS) - {name}:
        lake.delete_run(other)
    run, expired = lake.run(name), oracle.load(EXPIRED, SHAPES[name]) if name == "narrow" else ()
    for _ in ("as released", "after upkeep"):
        assert (run.shape, run.finished, run.verify().ok) == (SHAPES[name], name == "wide", True)
        oracle.assert_reads_equal(run, REQUESTS[name])
        oracle.assert_views_equal(lake, run.shape, REQUESTS[name], expired)
        if name == "narrow":
            assert [r.annotations for r in run.get_many(["folded", "continued"])] == [{"reward": 1}, {"reward": 0.5}]
        run.compact()
        lake.gc(grace=0)
    put(run, "new")
    assert run.get("new").complete


@pytest.mark.parametrize("name", version_2.VIEWS)
def test_a_version_2_lake_opens_whole_and_can_be_kept_up(tmp_path, name):
    lake, views = routelake.Lake(shutil.copytree(version_2.FOLDER, tmp_path / "lake")), version_2.VIEWS[name]
    for other in set(version_2.VIEWS) - {name}:
        lake.delete_run(other)
    run = lake.run(name)
    for _ in ("as released", "after upkeep"):
        assert (run.format_version, run.attempt, run.finished, run.verify().ok) == (2, len(views) - 1, False, True)
        for attempt, requests in enumerate(views):
            oracle.assert_reads_equal(lake.run(name, attempt=attempt), requests)
        oracle.assert_views_equal(lake, run.shape, views[-1], oracle.load(EXPIRED, run.shape))
        if name == "job":
            rewards = [lake.run(name, attempt=attempt).get("redone").annotations for attempt in range(3)]
            assert rewards == [{"reward": 0}, {}, {}]
            assert (run.get("bound").parent, run.get("bound").episode) == ("sample-0", "episode")
            assert [tuple(row.values()) for row in run._snapshot().state.metrics.to_pylist()] == version_2.METRICS
        run.compact()
        lake.gc(grace=0)
    put(run, "new")
    assert run.get("new").complete


def test_the_version_2_lake_has_all_that_the_version_added():
    state = routelake.Lake(version_2.FOLDER).run("job")._snapshot().state
    recent = [row for item in state.commits for row in item.entries.to_pylist()]
    checkpointed = [row for rows in state.checkpoint.scan(state.checkpoint.head.parts) for row in rows.to_pylist()]
    assert {row["kind"] for row in recent + checkpointed} == VERSION_2.kinds - {"fence"} | {"gone"}
    used = {name for row in checkpointed for name, value in row.items() if value is not None}
    assert used >= set(VERSION_2.entry.names) - set(VERSION_1.entry.names)


@pytest.mark.parametrize("version", [1, 2])
def test_the_documented_reader_needs_only_duckdb(version):
    folder = FOLDER if version == 1 else version_2.FOLDER
    views = {run: [REQUESTS[run]] for run in REQUESTS} if version == 1 else version_2.VIEWS
    expected = {
        (run, request_id, SHAPES.get(run, version_2.SHAPE).moe_layers[-1], attempt): [
            [position, list(token.row[-1])]
            for position, token in enumerate(oracle.merged(view[request_id]) if request_id in view else ())
            if token.row
        ]
        for run in views
        for attempt, view in zip([*range(len(views[run]) - 1), None], views[run], strict=True)
        for request_id in {"old", "dropped"}.union(*views[run])
    }
    script = f"""{examples(FORMAT)[-1]}
import sys
print(json.dumps([read_layer({str(folder)!r}, *arguments) for arguments in {list(expected)!r}]))
assert "routelake" not in sys.modules
"""
    found = json.loads(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)
    assert dict(zip(expected, found, strict=True)) == expected


def test_every_stored_column_is_documented():
    names = [*commit.SCHEMA.names, *rollup.SCHEMA.names, *NEWEST.head.names, *token_file.schema(SHAPE).names[:-3]]
    names += [*deletion.SCHEMA.names, *timeline.SCHEMA.names, *NEWEST.kinds, *NEWEST.options]
    names += json.loads((FOLDER / "runs" / "run=wide" / "run.json").read_text())
    assert [name for name in names if f"`{name}`" not in FORMAT] == []


def test_the_format_pages_first_example_writes_the_files_that_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(FORMAT)[0], names := {})
    shown = [re.sub(r"\w{8}-\d{8}-\w{12}", "WRITER", re.sub(r"bucket=\d", "bucket=B", file)) for file in names["files"]]
    assert shown == re.findall(r"^lake/\S+", FORMAT, re.MULTILINE)
    assert pq.ParquetFile(names["files"][-1]).read()["layer_0_0"][0].as_py() == 0x0500


def test_the_operations_pages_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples((DOCS / "operations.md").read_text())), names := {})
    assert capsys.readouterr().out == "['q1', 'q2'] True\n"
    assert names["top"].collect()["expert"].to_list() == [0, 3, 0, 3]
