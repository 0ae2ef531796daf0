"""A checkpoint comes back whole, with the experts that transformers saves under other names."""

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.train.integrations.trl.jobs import PROMPTS, make_trainer, save_model

SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def differing(model, folder):
    saved = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return [name for name, weight in model.state_dict().items() if not torch.equal(weight.cpu(), saved[name])]


@pytest.mark.parametrize("sharded", [False, True])
def test_resuming_restores_every_weight(model, tmp_path, sharded):
    first, checkpoint = make_trainer(model, tmp_path, max_steps=1, **SAVING), tmp_path / "checkpoint-1"
    first.train()
    assert any("experts" in name for name in differing(first.model, model))
    if sharded:
        (checkpoint / "model.safetensors").unlink()
        first.model.save_pretrained(checkpoint, max_shard_size="20KB")
        assert (checkpoint / "model.safetensors.index.json").exists()

    resumed = make_trainer(model, tmp_path, max_steps=2)
    seen = []

    class AtTheStart(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            seen.append(differing(resumed.model, checkpoint))

    resumed.add_callback(AtTheStart())
    resumed.train(resume_from_checkpoint=str(checkpoint))
    assert seen == [[]]


def test_the_best_model_is_restored_whole(model, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    earliest = {"metric_for_best_model": "num_tokens", "greater_is_better": False}
    arguments = {"eval_dataset": datasets.Dataset.from_dict({"prompt": PROMPTS[:1]})}
    trainer = make_trainer(model, tmp_path, arguments=arguments, **SAVING, **best, **earliest)
    trainer.train()
    assert any("experts" in name for name in differing(trainer.model, tmp_path / "checkpoint-2"))
    assert differing(trainer.model, tmp_path / "checkpoint-1") == []
