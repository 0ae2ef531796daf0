"""Folders of made-up models that vLLM can load. Token n is the word `wn`."""

import tokenizers
import torch
import transformers

VOCAB_SIZE = 512
_TEMPLATE = "{% for message in messages %}w2 {{ message.content }} {% endfor %}w3"
_COMMON = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,  # large, so that routing depends on the context
    "num_experts_per_tok": 4,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": None,
}
_FAMILIES = {
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 128, "mlp_only_layers": [1], "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 32, "sliding_window": 32},
    "qwen3_next": {
        "num_experts": 32,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def save_model(folder, family="qwen3_moe", *, weights=True, seed=0, **overrides):
    config = transformers.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | overrides)
    with torch.device("cpu" if weights else "meta"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    (model if weights else config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE).save_pretrained(folder)
    return str(folder)
