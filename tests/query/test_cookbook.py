"""docs/sql.md tells the truth."""

import re
from pathlib import Path

import pytest

from routelake.query import reference

PAGE = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
QUERIES = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)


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
