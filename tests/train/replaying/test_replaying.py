from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from routelake import InputError
from routelake.models.moe import model_shape, moe_layers
from routelake.train import collate, replay
from tests.tiny_models import FAMILIES, tiny_model
from tests.train import reference
from tests.train.reference import foreign_batch, loss_of, own_batch, seen_by_experts, stacked_ids, take_gradients
from tests.train.samples import routings

GROUP_LIMITED_SOFTMAX = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "deepseek_v2": ("deepseek_v2", GROUP_LIMITED_SOFTMAX),
    "one_group": ("glm4_moe", {"n_group": 1}),  # its top-2 within a group looks much like the real choice
    "normalized": ("qwen3_moe", {"norm_topk_prob": True}),
    "wide_mixer": ("phimoe", {"router_jitter_noise": 0.2}),
}


@pytest.fixture(params=VARIANTS)
def model(request):
    family, overrides = VARIANTS[request.param]
    return tiny_model(family, **overrides)


@pytest.mark.parametrize("training", [False, True])
def test_a_models_own_routing_replays_bit_for_bit(model, training):
    model.train(training)
    torch.manual_seed(0)  # PhiMoE samples its experts in training
    batch = own_batch(model)
    torch.manual_seed(0)
    native = loss_of(model, batch)
    native.backward()
    expected = take_gradients(model)
    torch.manual_seed(0)
    with replay(model, batch) as state:
        loss = loss_of(model, batch)
        loss.backward()
    assert torch.equal(loss, native)
    torch.testing.assert_close(take_gradients(model), expected, rtol=0, atol=0)
    assert state.report().differing_tokens == 0 or (training and model.config.model_type == "phimoe")


def test_other_routing_gives_the_gradients_of_a_reference_written_by_hand(model):
    batch = foreign_batch(model, gaps={0: slice(3, 5)})
    expected = reference.gradients_by_hand(model, batch)
    with seen_by_experts(model) as seen, replay(model, batch):
        loss_of(model, batch).backward()
    found = take_gradients(model)
    reference.assert_same_gradients(found, expected)
    assert torch.equal(stacked_ids(seen, batch)[batch.valid], batch.experts[batch.valid].long())
    assert all(weights.min() > 0 for _, weights in seen.values())  # also from a group that the model would mask
    routers = [each for name, each in found.items() if name.endswith(("gate.weight", "router.weight"))]
    assert len(routers) >= len(seen)
    assert all(gradient.any() for gradient in routers)


def test_positions_that_are_not_valid_route_natively():
    model = tiny_model("mixtral")
    own = own_batch(model, gaps={0: slice(2, 4)})
    batch = replace(own, experts=torch.where(own.valid[..., None, None], own.experts, (own.experts + 1) % 8))
    with seen_by_experts(model) as seen, replay(model, batch):
        loss_of(model, batch)
    assert torch.equal(stacked_ids(seen, batch), own.experts.long())


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_every_layout_gives_the_same_loss(layout):
    model = tiny_model("qwen3_moe")
    losses = []
    for batch in (foreign_batch(model), foreign_batch(model, layout=layout, pad_to_multiple_of=4)):
        with replay(model, batch):
            losses.append(loss_of(model, batch))
    torch.testing.assert_close(*losses)


def test_the_report_counts_sets_that_differ_at_valid_positions():
    model = tiny_model("deepseek_v3")
    own = own_batch(model)
    experts = own.experts.flip(3)  # another slot order is no difference
    for row, position in [(0, 1), (1, 3), (1, 7)]:  # the last is padding
        experts[row, position, 1, 0] = min(set(range(8)) - set(experts[row, position, 1].tolist()))
    with replay(model, replace(own, experts=experts)) as state:
        loss_of(model, own)
    report = state.report()
    assert (report.tokens, report.differing_tokens, report.differing_by_layer) == (13, 2, {1: 0, 2: 2})
    assert (report.token_share, report.router_share) == (2 / 13, 2 / 26)
    assert (report + report).differing_by_layer == {1: 0, 2: 4}
    assert torch.equal(state.native_experts.sort().values, own.experts.sort().values)


def test_replay_adds_no_read_of_a_tensors_value(model):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func._overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
            return func(*args, **(kwargs or {}))

    batch = own_batch(model)
    with Reads() as native:
        loss_of(model, batch)
    with Reads() as replayed, replay(model, batch):
        loss_of(model, batch)
    assert replayed.count == native.count


def test_other_token_ids_raise_before_the_model_runs():
    model = tiny_model("mixtral")
    for layout, place in [("right", (1, 2)), ("packed", (0, 11))]:
        batch = foreign_batch(model, layout=layout)
        ids = batch.input_ids.clone()
        ids[place] = 2
        for entrance in (model, model.model):
            with pytest.raises(InputError, match="'r1', position 2: the model was given token 2"), replay(model, batch):
                entrance(ids)


def test_another_pad_token_and_ids_that_the_lake_lacks_are_accepted():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    ids = batch.input_ids.masked_fill(batch.padding_mask, 1)
    unknown = replace(batch, input_ids=batch.input_ids.index_fill(0, torch.tensor(0), -1))
    with replay(model, unknown) as state:
        model(input_ids=ids, attention_mask=batch.attention_mask)
    assert state.report().tokens == 13
    with pytest.raises(InputError, match="no token ids"):
        unknown.model_inputs()


def test_a_shape_that_does_not_fit_raises():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    with pytest.raises(InputError, match=r"shape \[2, 8\], but .* \[2, 9\]"), replay(model, batch):
        model(batch.input_ids[:, :-1])
    with pytest.raises(InputError, match=r"shape \[9, 2\]"), replay(model, batch):
        model(inputs_embeds=torch.zeros(9, 2, 32))
    with pytest.raises(InputError, match="layer 0 routes 3 tokens"), replay(model, batch):
        moe_layers(model)[0].block(torch.zeros(1, 3, 32))
    with pytest.raises(InputError, match="4 experts"), replay(tiny_model("mixtral", num_local_experts=4), batch):
        pass
    part = collate(routings([4], model_shape(model), layers=[0, 2]))
    with pytest.raises(InputError, match="no routing for the model's layer 1"), replay(model, part):
        pass
    with pytest.raises(InputError, match="do not fit each other"), replay(model, replace(batch, valid=batch.valid[:1])):
        pass


def test_a_router_that_never_asks_raises():
    model = tiny_model("mixtral")
    batch, router = foreign_batch(model), moe_layers(model)[1].block.gate

    def by_sorting(hidden):
        logits = hidden @ router.weight.T
        weights, ids = logits.softmax(1).sort(descending=True)
        return logits, weights[:, :2], ids[:, :2]

    router.forward = by_sorting
    with pytest.raises(InputError, match="layer 1 did not take its routing"), replay(model, batch):
        loss_of(model, batch)
    assert router.forward is by_sorting


@pytest.mark.parametrize("change", [lambda ids: (ids + 1) % 8, lambda ids: ids.add_(1).remainder_(8)])
def test_ids_that_change_after_the_router_raise(change):
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    moe_layers(model)[2].experts.register_forward_pre_hook(lambda _, args: (args[0], change(args[1]), args[2]))
    with pytest.raises(InputError, match=r"layer 2 did not .* changed"), replay(model, batch):
        loss_of(model, batch)


def test_a_layer_that_is_skipped_raises_before_the_backward_pass():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    model.model.layers[2].forward = lambda hidden, *args, **kwargs: hidden
    with pytest.raises(InputError, match=r"layer 2 did not .* never ran"), replay(model, batch):
        loss_of(model, batch).backward()
    assert not take_gradients(model)


def test_a_block_without_a_forward_pass_or_inside_another_raises():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    with pytest.raises(InputError, match="no forward pass"), replay(model, batch):
        pass
    with pytest.raises(InputError, match="already inside"), replay(model, batch), replay(model, batch):
        pass


def test_the_model_is_as_before_after_a_block_that_failed():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    before = loss_of(model, batch)
    with pytest.raises(KeyboardInterrupt), replay(model, batch):
        raise KeyboardInterrupt
    assert torch.equal(loss_of(model, batch), before)
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_a_pipeline_stage_needs_only_its_own_layers():
    class Elsewhere(torch.nn.Module):
        def forward(self, hidden, *args, **kwargs):
            return hidden

    model = tiny_model("mixtral")
    batch = collate(routings([5], model_shape(model), layers=[2, 1]))
    model.model.layers[0] = Elsewhere()
    with seen_by_experts(model) as seen, replay(model, batch) as state:
        loss_of(model, batch)
    assert torch.equal(seen[2][0][:4], batch.experts[0, :4, 0].long())
    assert list(state.report().differing_by_layer) == [1, 2]


def test_inference_mode_replays_too():
    model = tiny_model("mixtral")
    batch = foreign_batch(model)
    with reference.by_hand(model, batch):
        expected = loss_of(model, batch)
    with torch.inference_mode(), replay(model, batch):
        torch.testing.assert_close(loss_of(model, batch), expected)


def test_a_compiled_model_takes_each_batchs_routing_and_then_its_own_again():
    model = tiny_model("mixtral", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    first = foreign_batch(model)
    native = loss_of(compiled, first)
    for batch in (first, replace(first, experts=(first.experts + 3) % 8)):
        with reference.by_hand(model, batch):
            expected = loss_of(model, batch)
        with replay(compiled, batch):
            torch.testing.assert_close(loss_of(compiled, batch), expected)
    with pytest.raises(InputError, match="was given token"), replay(compiled, first):
        compiled(**first.model_inputs() | {"input_ids": first.input_ids.flip(1)})
    assert torch.equal(loss_of(compiled, first), native)
