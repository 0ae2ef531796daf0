"""TRL's GRPO with routing replay, on a CPU: python examples/trl_grpo.py [FOLDER]

A small MoE with random weights learns to count. Only the import of the trainer knows of routelake.
"""

import sys
from itertools import pairwise

import datasets
import tokenizers
import transformers
from trl import GRPOConfig

from routelake.trl import GRPOTrainer  # in place of: from trl import GRPOTrainer

DIGITS = 10
QUERY = "SELECT step, name, value FROM step_metrics WHERE name IN ('reward', 'routelake/k3_kl') ORDER BY name, step"


def make_tokenizer():
    vocabulary = {str(digit): digit for digit in range(DIGITS)} | {"<end>": DIGITS}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def make_model(seed=0, layers=2, experts=8, top_k=2):
    transformers.set_seed(seed)
    config = transformers.Qwen3MoeConfig(
        vocab_size=DIGITS + 1,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        initializer_range=0.08,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def make_prompts():
    return datasets.Dataset.from_dict({"prompt": [" ".join(f"{number:03}") for number in range(1000)]})


def counts_on(prompts, completion_ids, **_):
    """How many of the sampled digits are one more than the digit before."""
    sequences = [[int(prompt[-1]), *ids] for prompt, ids in zip(prompts, completion_ids, strict=True)]
    return [sum(after == (before + 1) % DIGITS for before, after in pairwise(each)) / 8 for each in sequences]


def make_config(folder, **changes):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "max_completion_length": 8,
        "learning_rate": 3e-3,
        "max_steps": 60,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOConfig(folder, **settings | changes)


def main(folder, **changes):
    trainer = GRPOTrainer(
        make_model(),
        reward_funcs=counts_on,
        args=make_config(str(folder), num_iterations=2, **changes),
        train_dataset=make_prompts(),
        processing_class=make_tokenizer(),
    )
    trainer.train()
    print(f'Now try: routelake sql {folder}/_routelake "{QUERY}"')


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "trl-grpo")
