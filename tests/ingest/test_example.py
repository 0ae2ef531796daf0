import re
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_pages_first_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "ingest.md").read_text(), re.DOTALL)[1], {})
    assert "positions 0:83" in (printed := capsys.readouterr().out) and "82 valid" in printed
