import re
from pathlib import Path

import torch

from tests.tiny_models import tiny_model

DOCS = Path(__file__).parents[2] / "docs"


def test_the_first_examples_of_recording_and_of_training_run_one_after_the_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("qwen3_moe")
    names = {"model": model, "prompts": torch.tensor([[5, 6, 7], [8, 9, 10]])}
    for page in ("transformers.md", "train.md"):
        exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1], names)
    exec(re.search(r"## Plans.*?```python\n(.*?)```", (DOCS / "train.md").read_text(), re.DOTALL)[1], names)
    assert [routing.layers for routing in names["routings"]] == [(0, 1)]
    assert len(names["run"].request_ids()) == 4
    assert model.model.layers[0].mlp.gate.weight.grad.any()
    assert "0.0% of the routers' choices" in capsys.readouterr().out
