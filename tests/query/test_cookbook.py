"""docs/sql.md tells the truth."""

import re
import shutil
from pathlib import Path

import pytest

import routelake
from routelake.query import reference
from tests.query import granite

PAGE = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
QUERIES = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def granite_sql(granite_lake, tmp_path_factory):
    """With metrics, and with a run "agent" that was rewound, and has a branch and a conflict."""
    lake = routelake.Lake(shutil.copytree(granite_lake, tmp_path_factory.mktemp("cookbook") / "lake"))
    with lake.run("grpo").writer() as writer:
        writer.log(1, kl=1e-3)
    run = lake.create_run("agent", granite.SHAPE)
    for rollout in (granite.rollouts()[0], granite.trainer_rollouts()[0]):
        if run.request_ids():
            run.rewind(0)
        with run.writer() as writer:
            for name, ids in (("a", rollout.token_ids), ("b", rollout.token_ids), ("b", rollout.token_ids + 1)):
                writer.append(name, ids, rollout.experts, step=0, episode="task")
            writer.append("c", rollout.token_ids, rollout.experts[9:], start=9, parent="a", step=0, episode="task")
            writer.log(0, kl=1e-3)
    with routelake.connect(lake, abandoned=True) as connection:
        yield connection


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: " ".join(query.split())[:60])
def test_each_query_gives_rows(granite_sql, query):
    rows = granite_sql.execute(query).fetchall()
    assert rows and any(value is not None for value in rows[0])


def test_each_view_and_macro_has_an_example(granite_sql):
    names = [*reference.views(granite_sql), *reference.macros(granite_sql)]
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"(FROM|JOIN) {name}\b|\b{name}\(", "".join(QUERIES))] == []


def test_the_views_have_the_columns_that_are_listed(granite_sql):
    listed = dict(re.findall(r"^\| `(\w+)` \| [^|]+ \| (run, [^|]+) \| [^|]+ \|$", PAGE, re.MULTILINE))
    assert listed == {view: ", ".join(granite_sql.view(view).columns) for view in reference.views(granite_sql)}


def test_the_first_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert "[(0, 1, 1.0)]" in capsys.readouterr().out
