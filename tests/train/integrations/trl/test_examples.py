import re
from pathlib import Path

import torch

from examples import trl_grpo
from tests.train.integrations.trl.jobs import run_of, save_model

DOCS = Path(__file__).parents[4] / "docs"


def test_the_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (DOCS / "trl.md").read_text(), re.DOTALL)[1]
    code = re.sub(r"ibm-granite/[\w.-]+", save_model(tmp_path / "model"), code)
    exec(code.replace("max_steps=2", f"max_steps=2, use_cpu={not torch.cuda.is_available()}"), {})
    assert len(run_of(tmp_path / "grpo-7").request_ids()) == 16


def test_the_example_trains_and_its_query_runs(tmp_path, routelake_cli):
    trl_grpo.main(tmp_path, max_steps=2)
    assert "routelake/k3_kl" in routelake_cli("sql", tmp_path / "_routelake", trl_grpo.QUERY).out
