"""Tiny MoE models with random weights, by family name."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 64
PAD, EOS = 0, 1

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large, so that routing depends on the context
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": EOS,
    "num_experts_per_tok": 2,
}
_GROUPED = {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}

# Each has 3 layers and 8 experts, and is top-2.
_FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 16},
    "olmoe": {"num_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "phimoe": {"num_local_experts": 8},
    "deepseek_v3": {**_GROUPED, **_LATENT, "first_k_dense_replace": 1},
    "glm4_moe": {**_GROUPED, "first_k_dense_replace": 1, "head_dim": 16},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 1},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "sliding_window": 8},
}
FAMILIES = tuple(_FAMILIES)
FIRST_LAYER_DENSE = ("deepseek_v3", "glm4_moe", "ernie4_5_moe")


def tiny_model(family, seed=0, **overrides):
    """A float32 model in eval mode. `family` is one of FAMILIES, or any model type if `overrides` configure it."""
    config = AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES.get(family, {}), **overrides})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 2 and ("gate" in name or "router" in name):  # some families start these at zero
                torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()
