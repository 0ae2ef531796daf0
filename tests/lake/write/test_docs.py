import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def test_the_examples_of_the_page_on_writing_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / "writing.md").read_text(), re.DOTALL)), names)
    assert names["run"].request_ids() == ["task-17", "task-17/retry", "task-18"]


def test_the_page_on_stores_shows_what_check_prints(tmp_path, routelake_cli):
    assert routelake_cli("check", tmp_path).out.replace(str(tmp_path), "/data/lake") in (DOCS / "stores.md").read_text()
