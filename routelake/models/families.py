"""What a config does not say about transformers' MoE families, by the `model_type` of their text decoder.

tests/models/test_families.py holds these tables to every family in the installed transformers.
"""

import sys
from collections.abc import Mapping
from typing import Any

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_KS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")

_DENSE_PREFIXES = {  # by the number of layers that are dense at the start, unless the config says otherwise
    0: """aria cohere2_moe dbrx deepseek_ocr2 deepseek_v2 dots1 flex_olmo gpt_oss granitemoe granitemoe_swa
        granitemoehybrid granitemoeshared hunyuan_v1_moe inkling inkling2 jetmoe kolibri1 lara_mini llama4 mellum
        minimax minimax_m2 minimax_m3_vl mistral4 mixtral muse_spark olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe
        qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe solar_open zaya""",
    1: """afmoe axk1 axk2 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe exaone_moe glm4_moe glm4_moe_lite glm4v_moe
        hy_v3 hy_v4 hy_v4_vl kimi_linear laguna mimo_v2_flash minicpm5_moe mistral_large4 unlimited_ocr""",
    2: "bailing_hybrid lfm2_moe",
    3: "beam deepseek_v3 deepseek_v32 glm5_next glm_moe_dsa step3p5",
}

# What each family's config class assumes for the keys that shape its routing. `dense_prefix` is our own.
DEFAULTS: dict[str, dict[str, Any]] = {
    **{family: {"dense_prefix": count} for count, families in _DENSE_PREFIXES.items() for family in families.split()},
    "deepseek_v4": {"num_hash_layers": 3},
    "doge": {"is_moe": False},
    "flint": {"mlp_only_layers": [0, 1]},
    "gemma4": {"enable_moe_block": False},
    "inkling2_loop": {"loop_num_passes": 3, "loop_layer_index_start": 6, "loop_layer_index_end": 18},
    "jamba": {"expert_layer_period": 2, "expert_layer_offset": 1},
    "kolibri1_1": {"mlp_only_layers": [0, 1]},
    "longcat_flash": {"zero_expert_num": 256},
    "nemotron_h": {"hybrid_override_pattern": "ME*-"},
}

# From this release of transformers on, these keep the sequences of a packed row apart: given position ids and
# boundaries, and with their recurrent layers run on one sequence at a time. Replay gives all others padded rows.
_PACKING_SINCE = {
    (5, 5): """axk1 cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 dots1 ernie4_5_moe exaone_moe flex_olmo gemma4
        glm4_moe glm4_moe_lite granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 jamba
        jetmoe kimi_linear laguna lfm2_moe longcat_flash mellum mimo_v2_flash minimax_m2 mistral4
        mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
        qwen3_vl_moe solar_open step3p5""",
    (5, 27): """afmoe aria axk2 bailing_hybrid beam dbrx deepseek_v32 dots3_note ergo flint glm_moe_dsa gpt_oss
        granitemoehybrid hy_v4 hy_v4_vl kolibri1 lara_mini minicpm5_moe mistral_large4 muse_spark
        unlimited_ocr""",
}


def family_of(model_type: object) -> str:
    return model_type.removesuffix("_text") if isinstance(model_type, str) else ""


def can_pack(family: str) -> bool:
    return any(family in names.split() and transformers_release() >= since for since, names in _PACKING_SINCE.items())


def transformers_release() -> tuple[int, ...]:
    """(major, minor) of the transformers that the caller's model came from."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def looped_layers(config: Mapping[str, Any], num_layers: int) -> str | None:
    """Why a model that runs some of its layers several times for each token has no shape."""
    looped = range(num_layers)[config.get("loop_layer_index_start") : config.get("loop_layer_index_end")]
    if (config.get("loop_num_passes") or 1) > 1 and looped:
        return f"layers {looped[0]} to {looped[-1]} route each token several times, and a run holds one choice a layer"
    return None
