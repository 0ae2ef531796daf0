"""What replay should do, written out by hand for each kind of router, and ways to get a batch for a model."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from routelake.models.moe import model_shape, moe_layers
from routelake.train import collate
from tests.train.samples import routings


def foreign_batch(model, lengths=(9, 6), gaps=None, **options):
    """Random routing, which the model would hardly have chosen."""
    return collate(routings(lengths, model_shape(model), gaps), **options).to(model.device)


@contextmanager
def seen_by_experts(model):
    """Yields a dict of layer number to the (ids, weights) that its experts were last called with."""
    seen = {}
    with ExitStack() as stack:
        for layer in moe_layers(model):

            def note(module, args, number=layer.number):
                seen[number] = args[1].detach().clone(), args[2].detach().clone()

            stack.enter_context(layer.experts.register_forward_pre_hook(note))
        yield seen


def stacked_ids(seen, batch):
    return torch.stack([seen[layer][0] for layer in sorted(seen)], 1).view(batch.experts.shape)


def own_batch(model, **options):
    """A batch with the model's own routing."""
    batch = foreign_batch(model, **options)
    with seen_by_experts(model) as seen:
        model(**batch.model_inputs())
    return replace(batch, experts=stacked_ids(seen, batch).to(batch.experts.dtype))


def loss_of(model, batch):
    logits = model(**batch.model_inputs()).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2).float(), batch.targets)


def take_gradients(model):
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return gradients


def _weights(config, logits, ids):
    def normalized(weights, wanted=True):
        return weights / weights.sum(1, keepdim=True) if wanted else weights

    family = config.model_type
    if family in ("granitemoe", "gpt_oss", "mixtral", "ernie4_5_moe"):
        return logits.gather(1, ids).softmax(1)
    if family in ("deepseek_v3", "glm4_moe"):
        return normalized(logits.sigmoid().gather(1, ids), config.norm_topk_prob) * config.routed_scaling_factor
    if family == "deepseek_v2":
        return logits.softmax(1).gather(1, ids) * config.routed_scaling_factor
    if family == "phimoe":
        return torch.cat([_mixer_weight(config, logits, ids[:, :slot], ids[:, slot, None]) for slot in (0, 1)], 1)
    return normalized(logits.softmax(1).gather(1, ids), config.norm_topk_prob)


def _mixer_weight(config, logits, earlier, chosen):
    """A softmax over the chosen expert and those near the best that is left."""
    left = logits.scatter(1, earlier, -torch.inf)
    best = left.max(1, keepdim=True).values
    near = (best - logits) / torch.maximum(logits.abs(), best) <= 2 * config.router_jitter_noise
    return torch.where(near.scatter(1, chosen, True), left, -torch.inf).softmax(1).gather(1, chosen)


@contextmanager
def by_hand(model, batch):
    """Throw the router's answer away at the valid positions, and compute ids and weights from its parameters."""
    valid = batch.valid.view(-1, 1)
    with ExitStack() as stack:
        for layer in moe_layers(model):
            router = layer.block.gate if hasattr(layer.block, "gate") else layer.block.router
            recorded = batch.experts.flatten(0, 1)[:, batch.layers.index(layer.number)].long()

            def swap(module, args, router=router, recorded=recorded):
                hidden, native, _ = args
                ids = torch.where(valid, recorded, native)
                logits = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None))
                return hidden, ids, _weights(model.config, logits, ids)

            stack.enter_context(layer.experts.register_forward_pre_hook(swap))
        yield


def gradients_by_hand(model, *batches):
    for batch in batches:
        with by_hand(model, batch):
            loss_of(model, batch).backward()
    return take_gradients(model)


def assert_same_gradients(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
