"""A job whose rollouts call a tool. A model with random weights spells no call, so its first token stands for one."""

import datasets
from trl.trainer import grpo_trainer

from tests.train.integrations.trl.jobs import PROMPTS

TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}w3 {{ message.content }}"
    "{% for call in message.tool_calls or [] %} {{ call.function.name }} {{ call.function.arguments }}{% endfor %} w1 "
    "{% else %}w4 {{ message.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
)


def look_up() -> str:
    """Looks something up."""
    return "w20 w21"


def with_tools(tokenizer, patch):
    """Arguments for the trainer. `patch` is `setattr`, or monkeypatch's."""

    def parse_response(tokenizer, ids, **_):
        calls = [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]
        return {"role": "assistant", "content": "", **({"tool_calls": calls} if ids[0] % 3 else {})}

    patch(grpo_trainer, "parse_response", parse_response)
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, {}
    prompts = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    dataset = datasets.Dataset.from_dict({"prompt": prompts})
    return {"tools": [look_up], "processing_class": tokenizer, "train_dataset": dataset}
