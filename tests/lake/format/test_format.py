import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import routelake
from routelake.lake.format import commit, deletion, rollup, token_file
from routelake.lake.format.versions import NEWEST
from tests.lake import oracle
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


def test_the_documented_reader_needs_only_duckdb():
    example = examples(FORMAT)[-1]
    asked = [(run, request_id, SHAPES[run].moe_layers[-1]) for run in REQUESTS for request_id in REQUESTS[run]]
    script = f"""{example}
import sys
print(json.dumps([read_layer({str(FOLDER)!r}, *arguments) for arguments in {asked!r}]))
assert "routelake" not in sys.modules
"""
    found = json.loads(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)
    assert found == [
        [
            [position, list(token.row[-1])]
            for position, token in enumerate(oracle.merged(REQUESTS[run][request_id]))
            if token.row
        ]
        for run, request_id, _ in asked
    ]


def test_every_stored_column_is_documented():
    names = [*commit.SCHEMA.names, *rollup.SCHEMA.names, *NEWEST.head.names, *token_file.schema(SHAPE).names[:-3]]
    names += deletion.SCHEMA.names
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
