import pytest
import torch

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.models.moe import model_shape, moe_layers, ranks_slots
from tests.tiny_models import FAMILIES, FIRST_LAYER_DENSE, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shape_keeps_the_models_own_layer_numbers(family):
    model = tiny_model(family)
    numbers = [1, 2] if family in FIRST_LAYER_DENSE else [0, 1, 2]
    assert model_shape(model) == ModelShape(3, 8, 2, numbers)
    names = {module: name for name, module in model.named_modules()}
    for layer, number in zip(moe_layers(model), numbers, strict=True):
        assert names[layer.block].startswith(f"model.layers.{number}.")
        assert layer.experts is layer.block.experts


@pytest.mark.parametrize("family", FAMILIES)
def test_only_routers_that_sort_are_said_to_rank(family):
    assert ranks_slots(tiny_model(family)) == (family not in ("deepseek_v3", "glm4_moe", "phimoe"))


def test_asking_whether_a_model_ranks_leaves_no_trace():
    model = tiny_model("mixtral", attention_dropout=0.5).train()
    state = torch.get_rng_state()
    ranks_slots(model)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())


def test_a_dense_model_is_refused_by_name():
    with pytest.raises(InputError, match="LlamaForCausalLM: no layer has a router"):
        model_shape(tiny_model("llama"))


def test_what_is_not_a_transformers_model_is_refused():
    with pytest.raises(InputError, match="Linear: it is not a transformers model"):
        model_shape(torch.nn.Linear(2, 2))


def test_experts_sharded_over_ranks_are_refused_because_their_ids_are_local():
    model = tiny_model("qwen3_moe")
    for layer in model.model.layers:
        layer.mlp.experts.num_experts = 4  # as transformers' expert parallelism leaves it
    with pytest.raises(InputError, match="expert parallelism"):
        model_shape(model)


def test_layers_of_different_top_k_are_refused():
    model = tiny_model("qwen3_moe")
    model.model.layers[1].mlp.gate.top_k = 3
    with pytest.raises(InputError, match="layers differ"):
        model_shape(model)


def test_experts_that_compute_nothing_are_counted_because_the_router_chooses_them():
    sizes = {"n_routed_experts": 8, "zero_expert_num": 4, "moe_topk": 2, "num_layers": 1, "num_hidden_layers": 2}
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16}
    assert model_shape(tiny_model("longcat_flash", **sizes, **latent)) == ModelShape(1, 12, 2)
