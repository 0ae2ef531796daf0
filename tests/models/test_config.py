import json
import subprocess
import sys

import pytest

from routelake import InputError, ModelShape
from routelake.ingest import read_shape
from routelake.models.families import DEFAULTS
from routelake.models.moe import model_shape
from tests.tiny_models import FAMILIES, tiny_model

DEEPER = {"num_hidden_layers": 6}
UNEVEN = [
    ("qwen3_moe", DEEPER | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("ernie4_5_moe", DEEPER | {"moe_layer_interval": 2, "moe_layer_start_index": 2, "moe_layer_end_index": 4}),
    ("deepseek_v3", DEEPER | {"first_k_dense_replace": 3}),
    ("jamba", DEEPER | {"num_experts": 4, "expert_layer_period": 3, "use_mamba_kernels": False}),
]


@pytest.mark.parametrize(("family", "overrides"), [(family, {}) for family in FAMILIES] + UNEVEN)
def test_a_config_gives_the_shape_of_the_model_built_from_it(tmp_path, family, overrides):
    model = tiny_model(family, **overrides)
    model.config.save_pretrained(tmp_path)
    expected = model_shape(model)
    assert read_shape(tmp_path) == read_shape(str(tmp_path / "config.json")) == read_shape(model.config) == expected


def test_a_multimodal_config_with_a_bom_is_read_without_torch(tmp_path):
    text = {"num_hidden_layers": 61, "n_routed_experts": 384, "num_experts_per_tok": 8, "first_k_dense_replace": 1}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text | {"moe_layer_freq": 1}}), "utf-8-sig")
    script = (
        "import sys; from routelake.ingest import read_shape;"
        "print(read_shape(sys.argv[1]), {'torch', 'transformers', 'httpx'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert printed.stdout == f"{ModelShape(61, 384, 8, range(1, 61))} set()\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "config.json: No such file"),
        ("{", "not valid JSON"),
        ("[]", "a JSON object"),
        ('{"num_hidden_layers": 12}', "the model is dense"),
        ('{"num_hidden_layers": 2, "num_experts": [4, 8], "moe_k": 2}', "num_experts must be an integer"),
    ],
)
def test_a_config_that_gives_no_shape_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_shape(tmp_path)


SIZES = {"num_hidden_layers": 6, "num_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "routed"),
    [
        ({"model_type": "deepseek_v4", "num_hash_layers": 2}, [2, 3, 4, 5]),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 0}, range(6)),
        ({"model_type": "flint", "mlp_only_layers": []}, range(6)),
        ({"model_type": "flint", "mlp_only_layers": None}, [2, 3, 4, 5]),
        (
            {"model_type": "ernie4_5_moe_vl", "moe_layer_start_index": [1, 2], "moe_layer_end_index": [7, 4]},
            range(1, 6),
        ),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*E-"}, [1, 4]),
        ({"model_type": "one_that_brings_its_own_code"}, range(6)),
    ],
)
def test_what_a_config_says_of_its_layers_goes_before_its_familys_defaults(config, routed):
    assert read_shape(SIZES | config) == ModelShape(6, 8, 2, routed)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "doge"},
        {"model_type": "gemma4_text"},
        {"model_type": "jamba", "num_experts": 1, "num_experts_per_tok": 1},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*--"},
    ],
)
def test_a_dense_model_of_a_family_that_can_have_experts_is_refused(config):
    with pytest.raises(InputError, match="the model is dense"):
        read_shape(SIZES | config)


def test_a_family_newer_than_our_table_gets_its_defaults_from_transformers(monkeypatch):
    monkeypatch.delitem(DEFAULTS, "laguna")
    assert read_shape(SIZES | {"model_type": "laguna"}) == ModelShape(6, 8, 2, range(1, 6))
