"""Packed sequences and images: the model must see each sequence as the engine did."""

from dataclasses import replace

import pytest
import torch

from routelake import InputError
from routelake.capture import model_shape, record_generate
from routelake.train import collate, replay
from tests.every_family import IMAGE, IMAGE_END, IMAGE_START, bare_config, build
from tests.tiny_models import tiny_model
from tests.train.reference import assert_same_gradients, foreign_batch, loss_of, take_gradients
from tests.train.samples import new_run


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "minimax"])  # the last runs as padded rows
@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_batches_in_flight_under_checkpointing_get_the_gradients_of_padded_ones(family, reentrant):
    model = build(bare_config(family)).train()
    lengths, gradients, natives = [(9, 6), (4, 7, 5)], [], []
    for options in ({}, {"layout": "packed", "pad_to_multiple_of": 2}):
        losses = []
        for batch in (foreign_batch(model, each, **options) for each in lengths):
            with replay(model, batch) as state:
                losses.append(loss_of(model, batch))
        natives.append(state.native_experts[batch.valid])
        sum(losses).backward()
        gradients.append(take_gradients(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)
    assert torch.equal(*natives)


@pytest.mark.parametrize("family", ["mixtral", "minimax"])
def test_packed_sequences_stay_apart_whatever_the_caller_leaves_out(family):
    model = build(bare_config(family))
    padded, packed = foreign_batch(model), foreign_batch(model, layout="packed")
    with replay(model, padded):
        expected = model.model(**padded.model_inputs()).last_hidden_state[~padded.padding_mask]
    calls = [
        lambda: model.model(packed.input_ids)[0],
        lambda: model.model(packed.input_ids, torch.ones_like(packed.input_ids), return_dict=False)[0],
        lambda: model(
            inputs_embeds=model.model.embed_tokens(packed.input_ids), output_hidden_states=True
        ).hidden_states[-1],
    ]
    for call in calls:
        with replay(model, packed):
            torch.testing.assert_close(call()[0], expected, rtol=0, atol=1e-4)


def test_a_model_with_code_of_its_own_is_not_trusted_to_keep_sequences_apart():
    model = tiny_model("mixtral")
    theirs = model.model

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = theirs.layers

        def forward(self, position_ids, **inputs):
            return theirs.forward(**inputs)

    model.model = Decoder()
    losses = []
    for batch in (foreign_batch(model), foreign_batch(model, layout="packed")):
        with replay(model, batch):
            loss_of(model, batch).backward()
        losses.append(take_gradients(model))
    assert_same_gradients(*losses)


def test_outside_replay_sparse_attention_is_told_the_boundaries():
    model = build(bare_config("deepseek_v32"))
    losses = [loss_of(model, foreign_batch(model, layout=layout)) for layout in ("right", "packed")]
    torch.testing.assert_close(*losses)
    assert "seq_idx" not in foreign_batch(model, layout="packed", context_parallel=(0, 2)).model_inputs()


def with_images(model, input_ids, pixels):
    """An image is 4 x 6 patches, which become 6 tokens."""
    names = ["mm_token_type_ids", *["moe_mm_token_type_ids"] * ("ernie" in model.config.model_type)]
    return {
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * len(pixels)),
        **dict.fromkeys(names, (input_ids == IMAGE).int()),
    }


@pytest.mark.parametrize(("family", "patch"), [("qwen3_vl_moe", 3 * 2 * 16 * 16), ("ernie4_5_vl_moe", 3 * 14 * 14)])
@torch.no_grad()
def test_rollouts_with_images_replay_to_the_models_own_logits_in_every_layout(family, patch):
    model = build(bare_config(family))
    run, own = new_run(shape=model_shape(model)), []
    pixels = list(torch.randn(2, 24, patch, generator=torch.Generator().manual_seed(0)))
    with run.writer() as writer, record_generate(model, writer) as recording:
        for name, text, image in zip("ab", ([5, 6, 7], [8]), pixels, strict=True):
            prompt = torch.tensor([[*text, IMAGE_START, *[IMAGE] * 6, IMAGE_END, 9]])
            options = {"min_new_tokens": 3, "max_new_tokens": 3, "suppress_tokens": [IMAGE, IMAGE_START, IMAGE_END]}
            ids = recording.generate(
                input_ids=prompt, **with_images(model, prompt, [image]), **options, request_ids=[name]
            )
            own.append(model(input_ids=ids, **with_images(model, ids, [image])).logits[0])
    for layout in ("right", "left", "packed"):
        batch = collate(run.get_many(["a", "b"]), layout=layout)
        inputs = batch.model_inputs() | with_images(model, batch.input_ids, pixels)
        with replay(model, batch) as state:
            torch.testing.assert_close(model(**inputs).logits[~batch.padding_mask], torch.cat(own), rtol=0, atol=1e-3)
        assert (state.report().tokens, state.report().differing_tokens) == (26, 0)

    shifted = torch.where((batch.input_ids == IMAGE)[..., None, None], (batch.experts + 1) % 16, batch.experts)
    with replay(model, replace(batch, experts=shifted)) as state:
        model(**inputs)
    assert state.report().differing_by_layer[run.shape.moe_layers[0]] == 12

    part = collate(run.get_many(["a", "b"], positions=slice(1, None)))
    with pytest.raises(InputError, match="pass position_ids of your own"), replay(model, part):
        model(**part.model_inputs(), **with_images(model, part.input_ids, pixels))
