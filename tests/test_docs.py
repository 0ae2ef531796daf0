"""The first examples that a user meets run as they are written, and links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from tests.tiny_models import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_first_example(page, **names):
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


def test_the_readmes_example_records_replays_and_queries(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("qwen3_moe")
    names = run_first_example("README.md", model=model, prompts=torch.tensor([[5, 6, 7], [8, 9, 10]]))
    assert names["run"].request_ids() == ["a", "b"]
    assert model.model.layers[0].mlp.gate.weight.grad.any()
    assert "max_vio" in capsys.readouterr().out


def test_the_api_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_first_example("docs/api.md")["routing"].annotations == {"reward": 1.0}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
