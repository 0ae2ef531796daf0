"""A step of TRL's GRPO with recording, fetching and replay, against one without, on a GPU.

The model has Qwen3-30B-A3B's shape with random weights, and trains LoRA with checkpointing. Rollouts come from
transformers' generate, and the lake is a local folder. The two trainers share the model, and take turns.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

from benchmarks.replay import WIDTH
from routelake.trl import GRPOTrainer

ON_GPU = torch.cuda.is_available()
TINY = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "moe_intermediate_size": 16, "vocab_size": 256}


class Clock(transformers.TrainerCallback):
    """From the step's first work to an idle device. It is the last callback, so it includes routelake's."""

    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self._started = self._now()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(self._now() - self._started)

    @staticmethod
    def _now():
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()


def make_trainer(trainer_class, model, folder, options):
    size = model.config.vocab_size
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    prompts = np.random.default_rng(0).integers(1, size, size=(64, options.prompt_tokens))
    config = trl.GRPOConfig(
        folder,
        use_cpu=not ON_GPU,
        bf16=False,  # the weights are
        per_device_train_batch_size=options.rollouts // 2,
        gradient_accumulation_steps=2,
        num_generations=8,
        max_completion_length=options.sampled_tokens,
        max_steps=1,
        learning_rate=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trainer_class(
        model,
        reward_funcs=lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids],
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": [" ".join(f"w{n}" for n in row) for row in prompts]}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock())
    return trainer, clock


def save(rows, options):
    context = {name: getattr(options, name) for name in ("layers", "rollouts", "prompt_tokens", "sampled_tokens")}
    context["device"] = torch.cuda.get_device_name() if ON_GPU else "cpu"
    context["versions"] = " ".join(f"{each.__name__}={each.__version__}" for each in (torch, transformers, trl))
    if rows:
        with open(options.output, "w", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0], *context], lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | context for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rollouts", type=int, default=32, help="in a step")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--sampled-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=8, help="of one step each way")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "trl_step.csv")
    options = parser.parse_args()
    sizes = WIDTH | {"num_hidden_layers": options.layers} | ({} if ON_GPU else TINY)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model("qwen3_moe", **sizes),
            dtype=torch.bfloat16,
            experts_implementation="grouped_mm",
        )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        (plain, without), (ours, with_replay) = (
            make_trainer(each, model, folder, options) for each in (trl.GRPOTrainer, GRPOTrainer)
        )
        for number in range(1 + options.rounds):  # the first warms up
            for trainer in (ours, plain) if number % 2 else (plain, ours):
                torch.manual_seed(number)
                trainer.train()
            logged = {name: value for entry in ours.state.log_history for name, value in entry.items()}
            assert logged["routelake/replayed_share"] == 1
            rows.append(
                {
                    "round": number,
                    "plain_seconds": round(without.seconds[-1], 3),
                    "replay_seconds": round(with_replay.seconds[-1], 3),
                    "ratio": round(with_replay.seconds[-1] / without.seconds[-1], 4),
                    "wait_seconds": round(logged["routelake/wait_seconds"], 3),
                }
            )
            print(rows[-1], flush=True)
            save(rows[1:], options)
    print(f"median ratio: {statistics.median(row['ratio'] for row in rows[1:]):.4f}")


if __name__ == "__main__":
    main()
