import json

import pytest
import torch

from routelake import InputError, ModelShape
from routelake.capture import model_shape, record_generate
from routelake.ingest import read_shape
from routelake.models.families import DEFAULTS, can_pack, family_of
from routelake.train import collate, replay
from tests.every_family import NUM_EXPERTS, NUM_IDLE_EXPERTS, NUM_LAYERS, bare_config, build, choices, families, stacked
from tests.train.samples import new_run, routings

IDLE_EXPERTS = {"longcat_flash": NUM_IDLE_EXPERTS, "zaya": 1}


@pytest.mark.parametrize("family", families())
@torch.no_grad()
def test_every_moe_family_gets_its_shape_capture_replay_and_packing_right(family):
    config = bare_config(family)
    model = build(config)
    name = family_of(model.config.get_text_config().model_type)
    assert name in DEFAULTS, "routelake/models/families.py must say which of this family's layers are dense"

    run = new_run(shape=model_shape(model))
    with choices(model) as seen, run.writer() as writer, record_generate(model, writer) as recording:
        prompt = torch.arange(3, 23)[None]
        recording.generate(input_ids=prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False, request_ids=["a"])
    shape = ModelShape(NUM_LAYERS, NUM_EXPERTS + IDLE_EXPERTS.get(family, 0), stacked(seen).shape[2], sorted(seen))
    saved = json.loads(model.config.to_json_string())
    assert run.shape == read_shape(model.config) == read_shape(saved) == read_shape(config) == shape
    captured = collate([run.get("a")])
    assert captured.valid[0, :-1].all()
    assert torch.equal(captured.experts[0, :-1].sort().values.long(), stacked(seen))

    own = model(input_ids=captured.input_ids[:, :20], use_cache=False).logits
    torch.testing.assert_close(replayed(model, [run.get("a", positions=slice(20))])[0], own)

    foreign = routings([11, 9], shape)
    alone, state = replayed(model, foreign[1:])
    assert state.report().differing_tokens > 0
    if family == "doge":
        with pytest.raises(InputError, match="cannot be kept apart"):
            replayed(model, foreign, layout="packed")
        return
    packed, state = replayed(model, foreign, layout="packed")
    torch.testing.assert_close(packed[:, 11:], alone, atol=1e-3, rtol=0)
    assert state.report().tokens == 18
    assert (state._inputs.rows is None) == can_pack(name)


def replayed(model, requests, **options):
    """The logits. Our own hooks must have seen the recorded experts."""
    batch = collate(requests, **options)
    with choices(model) as seen, replay(model, batch) as state:
        logits = model(**batch.model_inputs()).logits
    used = stacked(seen)
    if len(used) > batch.valid.numel():  # it ran as padded rows
        rows = used.unflatten(0, (len(requests), -1))
        used = torch.cat([row[:length] for row, length in zip(rows, batch.lengths, strict=True)])
    assert torch.equal(used[batch.valid[0]], batch.experts[batch.valid].sort().values.long())
    return logits, state
