"""A model's routing shape from its Hugging Face config, without its weights, torch or its remote code."""

import copy
import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from routelake.errors import InputError, needs_extra
from routelake.lake.shape import ModelShape
from routelake.models.families import DEFAULTS, EXPERT_COUNTS, TOP_KS, family_of, looped_layers
from routelake.validation import whole_number

_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_DENSE_PREFIXES = ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "dense_mlp_idx")
_LAYER_LISTS = ("mlp_layer_types", "moe_layers", "moe_layers_enum", "mlp_only_layers")
_BY_MODALITY = ("moe_layer_start_index", "moe_layer_end_index")  # ERNIE-VL lists the text's, then the images'
_MAX_BYTES = 64 << 20  # a quantised model's config lists every module


def read_shape(model: str | os.PathLike[str] | Mapping[str, Any] | Any) -> ModelShape:
    """`model` is a name on Hugging Face, a model's folder, its config.json, or a config that is already loaded."""
    if isinstance(model, str | os.PathLike):
        name, config = os.fspath(model), _load(os.fspath(model))
    else:
        name, config = "this config", model.to_dict() if hasattr(model, "to_dict") else model
    try:
        return _shape(config)
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read the routing's shape from {name}: {error}") from error


def _load(name: str) -> Any:
    path = Path(name).expanduser()
    if not os.path.exists(path):
        if name.startswith((".", "/", "~")) or name.endswith(".json"):
            raise InputError(f"cannot read the model {name}: there is no such file or folder")
        path = _download(name)
    path = path / "config.json" if path.is_dir() else path
    try:
        with open(path, "rb") as file:
            return json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def _download(name: str) -> Path:
    with needs_extra("ingest"):
        from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors, and its HTTP client's, have no common base
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"{name} is no folder here, and Hugging Face gave no config.json for it: {cause}") from error


def _shape(whole: Any) -> ModelShape:
    family, config = _text_config(whole)
    if config.get("is_encoder_decoder"):
        raise InputError("it is an encoder-decoder")
    num_experts, top_k = _number(config, *EXPERT_COUNTS), _number(config, *TOP_KS)
    if not num_experts or not top_k:
        raise InputError("it gives no number of experts and top-k, so the model is dense or names them in a new way")
    blocks = config.get("layers_block_type") or config.get("hybrid_override_pattern") or ()
    # A LongCat layer has two attentions and one router, and its num_hidden_layers counts the attentions.
    names = ("num_layers",) if "zero_expert_num" in config else ("num_hidden_layers", "num_layers", "n_layers")
    counted = len(blocks) if family == "nemotron_h" else _number(config, *names) or len(blocks) or None
    num_layers = whole_number("num_hidden_layers", counted, 1, 2**15)
    if family not in DEFAULTS and not config.keys() & {*_LAYER_LISTS, *_DENSE_PREFIXES}:
        config = _class_defaults(config) | config
    if problem := looped_layers(config, num_layers):
        raise InputError(problem)
    switched_off = config.get("enable_moe_block") is False or config.get("is_moe") is False
    if switched_off or (family, num_experts) == ("jamba", 1) or not (layers := _moe_layers(config, num_layers, blocks)):
        raise InputError("none of its layers chooses experts, so the model is dense")
    # Experts that compute nothing count, since the router chooses them. Zaya has one, which skips the layer.
    num_experts += _number(config, "zero_expert_num") or (family == "zaya")
    return ModelShape(num_layers, num_experts, top_k, layers)


def _text_config(config: Any) -> tuple[str, dict[str, Any]]:
    """The text decoder's family, and the keys that are set for it, by the config or by the family's defaults."""
    if not isinstance(config, Mapping):
        raise InputError(f"a config is a JSON object, not {type(config).__name__}")
    family = family_of(config.get("model_type"))
    for name in _TEXT_CONFIGS:
        if isinstance(config.get(name), Mapping):
            config = config[name]
            family = family_of(config.get("model_type")) or family
    if isinstance(config.get("ffn_config"), Mapping):  # DBRX
        config = {**config, **config["ffn_config"]}
    given = {name: value for name, value in config.items() if value is not None}
    given |= {name: given[name][0] for name in _BY_MODALITY if isinstance(given.get(name), list) and given[name]}
    if family == "nemotron_h" and "layer_types" in given:
        given.setdefault("layers_block_type", given["layer_types"])
    return family, DEFAULTS.get(family, {}) | given


def _class_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers makes of a family that is newer than our table, if it is installed and knows it."""
    if not isinstance(config.get("model_type"), str) or importlib.util.find_spec("transformers") is None:
        return {}
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        return {}
    try:
        return dict(CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config)).to_dict())
    except Exception as error:  # the config classes' checks have no common base
        raise InputError(f"transformers does not accept it: {error}") from error


def _number(config: Mapping[str, Any], *names: str) -> int | None:
    """The first of these that is set. Some families repeat it for each layer, or for each modality."""
    for name in names:
        if (value := config.get(name)) is not None:
            if isinstance(value, list) and value and value.count(value[0]) == len(value):
                value = value[0]
            return whole_number(name, value, -1)
    return None


def _moe_layers(config: Mapping[str, Any], num_layers: int, blocks: Any) -> list[int]:
    """Each family has its own way to say which layers are dense. One that lists them is taken at its word.

    A hash layer looks its experts up by token id. It makes no choice to record or replay, so it counts as dense.
    """
    layers = range(num_layers)
    if kinds := config.get("mlp_layer_types"):
        return [layer for layer, kind in zip(layers, kinds, strict=False) if kind not in ("dense", "hash_moe")]
    if "moe" in blocks or "hybrid_override_pattern" in config:
        return [layer for layer, kind in zip(layers, blocks, strict=False) if kind in ("moe", "E")]
    if listed := config.get("moe_layers") or config.get("moe_layers_enum"):
        named = {int(layer) for layer in (listed.split(",") if isinstance(listed, str) else listed)}
        return [layer for layer in layers if layer in named]
    if isinstance(flags := config.get("moe_layer_freq"), list):
        return [layer for layer, flag in zip(layers, flags, strict=False) if flag]

    first = _number(config, *_DENSE_PREFIXES, "moe_layer_start_index", "dense_prefix") or 0
    first = max(first, _number(config, "n_hash_layers", "num_hash_layers") or 0)
    last = _number(config, "moe_layer_end_index")
    period, offset = (
        _number(config, "expert_layer_period", "moe_layer_freq") or 1,
        _number(config, "expert_layer_offset"),
    )
    if step := _number(config, "decoder_sparse_step", "moe_layer_interval", "interleave_moe_layer_step"):
        period, offset = step, step - 1
    dense = config.get("mlp_only_layers") or ()
    stop = None if last in (None, -1) else (last or 0) + 1
    return [layer for layer in layers[first:stop] if layer % period == (offset or 0) and layer not in dense]
