"""Against the real megatron-core, which .ci/run installs: it has no wheel for Python 3.11."""

import os
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from routelake import InputError
from routelake.train import collate, replay_megatron, to_megatron
from tests.train.samples import SHAPE, routings

pytestmark = pytest.mark.filterwarnings("ignore:full scope is deprecated")

GROUPED = {"moe_router_score_function": "sigmoid", "moe_router_num_groups": 4, "moe_router_group_topk": 2}


@pytest.fixture
def core():
    if not os.environ.get("ROUTELAKE_REQUIRE_MEGATRON"):
        pytest.importorskip("megatron", reason="megatron-core is not installed; .ci/run shows how")
    with warnings.catch_warnings(action="ignore"):  # of the GPU libraries that it goes without
        from megatron.core import utils
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.moe import moe_utils, router, router_replay

    def routers(layers=SHAPE.moe_layers, **options):
        sizes = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 2, "moe_ffn_hidden_size": 8}
        routing = {"num_moe_experts": 16, "moe_router_topk": 2, "moe_router_load_balancing_type": "none"}
        config = TransformerConfig(**{**sizes, **routing, "moe_enable_routing_replay": True, **options})
        groups = SimpleNamespace(tp=None, cp=None, tp_cp=None, tp_dp_cp=None)
        model = torch.nn.ModuleList(router.TopKRouter(config, groups) for _ in layers)
        for each, layer in zip(model, layers, strict=True):
            each.set_layer_number(layer + 1)
        return model

    yield SimpleNamespace(routers=routers, utils=utils, moe=moe_utils, replay=router_replay)
    router_replay.RouterReplay.clear_global_router_replay_instances()


def logits_for(batch):
    """[S, B, E]"""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(*batch.valid.T.shape, SHAPE.num_experts, generator=generator).requires_grad_()


def weights_by_hand(logits, batch, layer, sigmoid=False):
    """[S, B, E], for the recorded experts at every position."""
    ids = batch.experts[:, :, batch.layers.index(layer)].transpose(0, 1).long()
    scores = logits.gather(2, ids).sigmoid() if sigmoid else logits.gather(2, ids).exp()
    return torch.zeros_like(logits).scatter(2, ids, scores / scores.sum(2, keepdim=True))


@pytest.mark.parametrize("function", ["softmax", "sigmoid"])
def test_set_replay_data_makes_the_routing_function_take_the_recorded_experts(core, function):
    batch = collate(routings([6, 4]))
    feeds = [core.replay.RouterReplay() for _ in batch.layers]
    core.replay.RouterReplay.set_replay_data(to_megatron(batch))
    core.replay.RouterReplay.set_global_router_replay_action(core.replay.RouterReplayAction.REPLAY_FORWARD)
    logits = logits_for(batch)
    for layer, feed in zip(batch.layers, feeds, strict=True):
        weights, _ = core.moe.topk_routing_with_score_function(
            logits.flatten(0, 1), 2, score_function=function, router_replay=feed
        )
        torch.testing.assert_close(weights, weights_by_hand(logits, batch, layer, function == "sigmoid").flatten(0, 1))


@pytest.mark.parametrize("options", [{}, GROUPED])
def test_a_stages_routers_take_their_own_layers_and_route_gaps_natively(core, options):
    batch = collate(routings([6, 4], gaps={0: 2}))
    model, logits = core.routers([3, 2], **options), logits_for(batch)
    native = model[0].routing(logits)[0].view_as(logits)
    with replay_megatron(model, batch):
        found = [router.routing(logits)[0].view_as(logits) for router in model]
    for layer, weights in zip([3, 2], found, strict=True):
        expected = torch.where(batch.valid.T[..., None], weights_by_hand(logits, batch, layer, bool(options)), native)
        torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(model[0].routing(logits)[0].view_as(logits), native)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_gets_its_own_micro_batch_after_a_pass_without_gradients(core, reentrant):
    first = collate(routings([6], positions=slice(5)))
    batches = [replace(first, experts=(first.experts + shift) % 16) for shift in range(3)]
    model, logits, scale = core.routers([1]), logits_for(first), torch.arange(16.0)
    with torch.no_grad(), replay_megatron(model, batches.pop()):
        model[0].routing(logits)
    losses = []
    for batch in batches:
        with replay_megatron(model, batch):
            losses.append((checkpoint(lambda x: model[0].routing(x)[0], logits, use_reentrant=reentrant) * scale).sum())
    for batch, loss in zip(batches, losses, strict=True):
        logits.grad = None
        loss.backward()
        [expected] = torch.autograd.grad((weights_by_hand(logits, batch, 1) * scale).sum(), logits)
        torch.testing.assert_close(logits.grad, expected)
    assert model[0].router_replay.router_replay_action is None  # or the next native pass would ask an empty queue


def test_what_megatron_would_get_wrong_without_a_word_raises(core):
    batch = collate(routings([6]))
    logits = logits_for(batch)
    fused = core.routers()
    fused[0].config.moe_router_fusion = True
    for model, given, message in [
        (fused, logits, "moe_router_fusion=False"),
        (core.routers(), torch.cat([logits, logits[:1]]), "routes 7 tokens, but the batch has routing for 6"),
        (core.routers(), logits, "layer 2 did not take its routing"),
        (core.routers([0]), logits, "no routing for the model's layer 0"),
        (core.routers(moe_router_topk=3), logits, "top-3"),
        (core.routers(moe_enable_routing_replay=False), logits, "moe_enable_routing_replay=True"),
    ]:
        with pytest.raises(InputError, match=message), replay_megatron(model, batch):
            model[0].routing(given)


def test_zigzag_slices_are_those_that_megatron_cuts(core, monkeypatch):
    requests = routings([11, 7])
    whole = collate(requests, pad_to_multiple_of=6)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 3)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group)
    for rank in range(3):
        columns = {"tokens": whole.input_ids, "labels": whole.targets, "experts": whole.experts}
        theirs = core.utils._get_batch_on_this_cp_rank_per_sequence_balancing(columns, rank)
        ours = collate(requests, context_parallel=(rank, 3))
        assert torch.equal(ours.input_ids, theirs["tokens"]) and torch.equal(ours.targets, theirs["labels"])
        assert torch.equal(ours.experts[ours.valid], theirs["experts"][ours.valid])


def test_a_hash_layer_needs_no_routing(core):
    model, batch = core.routers(layers=[0, *SHAPE.moe_layers]), collate(routings([4]))
    with pytest.raises(InputError, match="no routing for the model's layer 0"), replay_megatron(model, batch):
        pass
    model[0].is_hash_layer = True  # as releases of Megatron with DeepSeek-V4 mark it
    with replay_megatron(model, batch):
        chosen = [router.routing(logits_for(batch))[1] for router in model[1:]]
    assert chosen[0][0].nonzero().flatten().tolist() == sorted(batch.experts[0, 0, 0].tolist())
