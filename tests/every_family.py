"""Finds the MoE families of the installed transformers, builds a tiny model of each, and sees what its routers choose.

Nothing here uses routelake, so tests can take it as their oracle. A new family that does not build needs its sizes in
`_SIZES` or `_NEEDS`.
"""

import copy
import inspect
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

NUM_LAYERS, NUM_EXPERTS, NUM_IDLE_EXPERTS = 4, 16, 8
IMAGE, IMAGE_START, IMAGE_END = 100, 101, 102

_CLASSES = {**MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, **MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}

# A config's keyword takes the size of the first pattern that is all of its name.
_SIZES = {
    r"(num_hidden|num|n)_layers": NUM_LAYERS,
    r"(num|num_local|n_routed|moe_num)_experts": NUM_EXPERTS,
    r"zero_expert_num": NUM_IDLE_EXPERTS,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|o_groups": 2,
    r"n_groups?|num_expert_group|topk_group|depth|encoder_layers|[eb]os_token_id": 1,
    r"pad_token_id": 0,
    r"(unpadded_|ngram_)?vocab_size(_base|_per_layer_input)?": 128,
    r"(out_)?hidden_size|d_model|ple_embed_dim": 64,
    r"\w*intermediate_size(_mlp)?|(moe|projector|\w*ffn)_hidden_size|share_expert_dim|mamba_(d_head|head_dim)": 32,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"((global|swa|v|index|indexer|linear|linear_key|linear_value)_)?head_dim|kv_channels|(kv|q|o)_lora_rank": 16,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size|block_size|hc_lowrank|router_hidden_size": 16,
    r"hidden_size_per_layer_input": 16,
    r"(swa_)?num_(attention|key_value)_heads|(kv_|index_|mamba_)?n_heads|(linear_|mamba_)?num_heads": 4,
    r"linear_num_(key|value)_heads|encoder_attention_heads": 4,
    r"sliding_window|index_topk": 6,  # less than the tests' sequences, so that they come into play
    r"hidden_sizes": (8, 8, 8, 8),
    r"initializer_range": 0.2,
}


def _sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}}


_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
_NEEDS = {  # by folder, for the text config
    "bailing_hybrid": _ALTERNATING,
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "doge": {"is_moe": True, "sliding_window": None},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"per_layer_config": {}},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 16], **_sections(3, 3, 2)},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": _sections(2, 1, 1),
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "index_topk": 16},
    "granitemoehybrid": _ALTERNATING,
    "hy_v4_vl": _sections(2, 1, 1),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _ALTERNATING,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 2 * NUM_LAYERS},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "qwen3_omni_moe": _sections(3, 3, 2),
    "qwen3_vl_moe": _sections(3, 3, 2),
    "qwen4_exp": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4},
    "zaya": {"num_experts_per_tok": 1},
}


@cache
def families():
    """By folder, the simplest model type that samples text token by token, where the source has experts."""
    root, found = Path(transformers.__file__).parent / "models", {}
    for model_type in sorted(_CLASSES, key=lambda name: (name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, -len(name))):
        folder = model_type_to_module_name(model_type)
        sources = (file.read_text() for file in (root / folder).glob("modeling_*.py"))
        if folder not in found and any(re.search(r"(?m)^class \w*(Experts|MoE|Moe)\(nn\.", text) for text in sources):
            found[folder] = model_type
    found.pop("diffusion_gemma", None)  # it denoises whole blocks
    return dict(sorted(found.items()))


def bare_config(family, **changes):
    """What a config.json needs to make the family tiny. All else, such as which layers are dense, is left unsaid."""
    whole = transformers.AutoConfig.for_model(families()[family])

    def shrink(config):
        small = {"model_type": config.model_type}
        for name in inspect.signature(type(config)).parameters:
            if name in config.sub_configs and getattr(config, name, None) is not None:
                small[name] = shrink(getattr(config, name))
            elif pattern := next((pattern for pattern in _SIZES if re.fullmatch(pattern, name)), None):
                small[name] = _SIZES[pattern]
        return small | _NEEDS.get(family, {}) | changes if config is whole.get_text_config() else small

    if whole is whole.get_text_config():
        return shrink(whole)
    marks = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    return shrink(whole) | marks | {"image_start_token_id": IMAGE_START, "image_end_token_id": IMAGE_END}


def build(config):
    """A float32 model in eval mode."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model_class = getattr(transformers, _CLASSES[config["model_type"]])
        model = model_class(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
        for name, values in model.state_dict().items():
            if name.endswith("tid2eid"):
                values.copy_(torch.rand(len(values), NUM_EXPERTS).topk(values.shape[1]).indices)
            elif values.dim() > 1 and values.is_floating_point() and not values.any():  # as some routers start
                values.normal_(std=0.2)
    return model.eval()


def _unsorted(router, args, output):
    """From the tokens' slots in the order of their experts, and each expert's count."""
    experts = torch.repeat_interleave(torch.tensor(output[3]))
    return experts[output[0].argsort()].view(-1, router.top_k)


_READERS = {  # by a pattern for a module's class name: the ids [tokens, K], from a call to it
    "TopKGating$": _unsorted,
    "Llama4Router": lambda router, args, output: output[0].topk(router.top_k).indices,
    "LongcatFlashTopkRouter": lambda router, args, output: next(each for each in output if each.dtype == torch.int64),
    "ZayaRouter$": lambda router, args, output: torch.where(output[1] == 0, NUM_EXPERTS, output[2]),
    "^Embedding$": lambda embedding, args, output: args[0],  # Doge's experts
    "(Experts|NaiveMoe)$": lambda experts, args, output: args[1],
}


@contextmanager
def choices(model):
    """Yields, by layer number, a list that gains the sorted ids [tokens, K] of each call. Hash layers are left out."""
    layers, seen = defaultdict(list), defaultdict(list)
    for name, module in model.named_modules():
        found = re.search(r"\.(?:layers|blocks)\.(\d+)\.(.*)", name)
        if found and not re.search(r"attention\.(?!.*ffn)|shared|up_embed|ple\.|vis(ual|ion_[^m])|audio", name):
            layers[int(found[1])].append(module)

    def note(number, read, *call):
        seen[number].append(read(*call).flatten(0, -2).sort().values)

    with ExitStack() as stack:
        for number, modules in layers.items():
            if not any(hasattr(module, "tid2eid") for module in modules):
                fits = {kind: [each for each in modules if re.search(kind, type(each).__name__)] for kind in _READERS}
                kind = next(filter(fits.get, _READERS), None)
                for module in fits.get(kind, ()):
                    stack.enter_context(module.register_forward_hook(partial(note, number, _READERS[kind])))
        yield seen


def stacked(seen):
    """[tokens, layers, K]"""
    return torch.stack([torch.cat(seen[number]) for number in sorted(seen)], 1)
