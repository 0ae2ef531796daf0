"""Replay when forward passes are recomputed, on the CPU and on a GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from routelake import InputError
from routelake.train import replay
from tests.tiny_models import FAMILIES, tiny_model
from tests.train.reference import (
    assert_same_gradients,
    foreign_batch,
    gradients_by_hand,
    loss_of,
    own_batch,
    take_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(REENTRANT|gradient_checkpointing_enable):FutureWarning")
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
both_kinds = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request):
    return request.param


def two_batches(model):
    """The same tokens with other routing, so that nothing but the binding tells them apart."""
    first = foreign_batch(model)
    return first, replace(first, experts=(first.experts + 3) % 8)


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_torchs_wrapper(model, reentrant):
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer, kind)


def by_both(model, reentrant):
    by_transformers(model, reentrant)
    by_torchs_wrapper(model, reentrant)


def by_the_user(model, reentrant):
    for layer in model.model.layers:
        layer.mlp.forward = partial(checkpoint, layer.mlp.forward, use_reentrant=reentrant)


def gradients_of(model):
    return {name.replace("._checkpoint_wrapped_module", ""): each for name, each in take_gradients(model).items()}


@both_kinds
@pytest.mark.parametrize("enable", [by_transformers, by_torchs_wrapper, by_both])
@pytest.mark.parametrize("order", ["first in first out", "last in first out", "together", "inside the second block"])
def test_two_micro_batches_in_flight_each_keep_their_routing(device, enable, reentrant, order):
    model = tiny_model("qwen3_moe").to(device).train()
    first, second = two_batches(model)
    expected = gradients_by_hand(model, first, second)
    enable(model, reentrant)
    with replay(model, first) as state:
        losses = [loss_of(model, first)]
    report = state.report()
    with replay(model, second):
        losses.append(loss_of(model, second))
        if order == "inside the second block":
            losses.pop(0).backward()
    for loss in {"together": [sum(losses)], "last in first out": losses[::-1]}.get(order, losses):
        loss.backward()
    assert_same_gradients(gradients_of(model), expected)
    assert state.report() == report


@both_kinds
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_changes_no_gradient_in_any_family(device, family, reentrant):
    model = tiny_model(family).to(device).train()
    batches, gradients = two_batches(model), []
    for _ in range(2):
        torch.manual_seed(0)
        losses = []
        for batch in batches:
            with replay(model, batch):
                losses.append(loss_of(model, batch))
        sum(losses).backward()
        gradients.append(take_gradients(model))
        by_transformers(model, reentrant)
    assert_same_gradients(*gradients)


@both_kinds
def test_a_native_pass_stays_native_when_it_is_recomputed_inside_a_block(device, reentrant):
    model = tiny_model("qwen3_moe").to(device).train()
    batch = foreign_batch(model)
    loss_of(model, batch).backward()
    expected = take_gradients(model)
    by_transformers(model, reentrant)
    native = loss_of(model, batch)
    with replay(model, batch):
        loss_of(model, batch)
        native.backward()
    assert_same_gradients(take_gradients(model), expected)


@both_kinds
def test_a_users_own_checkpoint_is_right_inside_the_block_and_raises_outside(device, reentrant):
    model = tiny_model("qwen3_moe").to(device).train()
    batch = foreign_batch(model)
    expected = gradients_by_hand(model, batch)
    by_the_user(model, reentrant)
    with replay(model, batch):
        loss_of(model, batch).backward()
    assert_same_gradients(take_gradients(model), expected)
    with replay(model, batch):
        loss = loss_of(model, batch)
    with pytest.raises(InputError, match="call backward inside the replay block"):
        loss.backward()


def test_a_pass_without_gradients_in_the_block_is_not_taken_for_a_checkpoint():
    model = tiny_model("qwen3_moe").train()
    batch = foreign_batch(model)
    expected = gradients_by_hand(model, batch)
    with replay(model, batch):
        with torch.no_grad():  # as for the old log-probabilities
            loss_of(model, batch)
        loss = loss_of(model, batch)
    loss.backward()
    assert_same_gradients(take_gradients(model), expected)


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_users_own_checkpoint_inside_the_models_raises(reentrant):
    model = tiny_model("qwen3_moe").train()
    batch = foreign_batch(model)
    by_transformers(model, reentrant)
    by_the_user(model, reentrant)
    with pytest.raises(InputError, match="a checkpoint of its own"), replay(model, batch):
        loss_of(model, batch).backward()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_on_a_gpu_replay_is_exact_and_never_waits_for_the_device(device):
    model = tiny_model("qwen3_moe", num_hidden_layers=6).to(device, torch.bfloat16)
    batch = own_batch(model)
    pinned = batch.to("cpu").pin_memory()

    def count_waits(function):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                return function().item(), len(caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def replayed():
        moved = pinned.to(device, non_blocking=True)
        assert moved.experts.dtype == torch.int8
        with replay(model, moved):
            return loss_of(model, moved)

    count_waits(replayed)
    assert count_waits(replayed) == count_waits(lambda: loss_of(model, batch))
    with replay(model, pinned) as state:  # a batch may also stay on the host
        loss_of(model, batch)
    assert (state.report().tokens, state.report().differing_tokens) == (13, 0)
