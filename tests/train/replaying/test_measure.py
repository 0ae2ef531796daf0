import pytest
import torch

from routelake import InputError
from routelake.train import measure
from tests.capture.hooks import router_outputs, stacked
from tests.tiny_models import tiny_model
from tests.train.reference import foreign_batch, loss_of, own_batch, take_gradients


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "granitemoe"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_measuring_changes_no_gradient_and_counts_the_routers_that_differ(family, checkpointed):
    model = tiny_model(family).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = foreign_batch(model)
    with router_outputs(model) as passes:
        loss = loss_of(model, batch)
    loss.backward()
    expected = take_gradients(model)
    with measure(model, batch) as measured:
        loss_of(model, batch).backward()
    torch.testing.assert_close(take_gradients(model), expected, rtol=0, atol=0)
    own, recorded = stacked(passes[0]), batch.experts.flatten(0, 1)
    differs = (own.sort().values != recorded.sort().values).any(2)[batch.valid.flatten()]
    assert list(measured.report().differing_by_layer.values()) == differs.sum(0).tolist()
    assert differs.any()


def test_a_model_agrees_with_its_own_routing():
    model = tiny_model("qwen3_moe")
    batch = own_batch(model)
    with measure(model, batch) as measured:
        model(**batch.model_inputs())
    assert (measured.report().tokens, measured.report().differing_tokens) == (13, 0)


def test_other_tokens_and_a_block_without_a_forward_pass_are_refused():
    model = tiny_model("qwen3_moe")
    batch = foreign_batch(model)
    with pytest.raises(InputError, match="was recorded for"), measure(model, batch):
        model(input_ids=batch.input_ids.flip(0))
    with measure(model, batch) as measured, pytest.raises(InputError, match="chose no experts"):
        measured.report()
