"""Models whose routers and experts are wrapped, hidden or absent."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from routelake import InputError, ModelShape
from routelake.capture import model_shape, record_generate
from routelake.ingest import read_shape
from routelake.models.layers import moe_layers
from routelake.models.taps import tapped
from routelake.train import replay
from tests.every_family import bare_config, build, choices, stacked
from tests.tiny_models import tiny_model
from tests.train.reference import foreign_batch, loss_of
from tests.train.samples import new_run

PROMPT = torch.arange(3, 11)[None]


def recorded(model, shape):
    run = new_run(shape=shape)
    with choices(model) as seen, run.writer() as writer, record_generate(model, writer) as recording:
        recording.generate(input_ids=PROMPT, min_new_tokens=2, max_new_tokens=2, request_ids=["a"])
    routing = run.get("a")
    assert routing.valid[:-1].all()
    return torch.from_numpy(routing.experts[:-1]).sort().values.long(), stacked(seen)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
    ],
)
def test_lora_on_the_experts_or_the_routers_is_captured_and_replayed(targets):
    base = tiny_model("qwen3_moe")
    shape, batch = model_shape(base), foreign_batch(base)
    with replay(base, batch):  # what this finds must not outlive the adapter's arrival
        loss_of(base, batch)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, **targets))
    assert torch.equal(*recorded(model, shape))
    with choices(model) as seen, replay(model, batch):
        loss_of(model, batch).backward()
    assert torch.equal(stacked(seen)[batch.valid.flatten()], batch.experts[batch.valid].sort().values.long())
    assert all(
        each.grad.any() for name, each in model.named_parameters() if each.requires_grad and "lora_A" not in name
    )


def test_a_run_whose_shape_counts_the_hash_layers_gets_their_ids_too():
    model = build(bare_config("deepseek_v4"))
    assert model_shape(model).moe_layers == (3,)
    stored, learned = recorded(model, ModelShape(4, 16, 2))
    assert torch.equal(stored[:, 3:], learned)
    assert torch.equal(stored[:8, 0], model.model.layers[0].mlp.gate.tid2eid[PROMPT[0]].sort().values.long())


def test_layers_that_route_each_token_several_times_are_refused():
    config = bare_config(
        "inkling2_loop", loop_layer_index_start=1, loop_layer_index_end=3, n_layers_per_attn_res_block=1
    )
    for shape in (lambda: read_shape(config), lambda: model_shape(build(config))):
        with pytest.raises(InputError, match="layers 1 to 2 route each token several times"):
            shape()


@pytest.mark.parametrize("family", ["llama4", "mixtral"])
@torch.no_grad()
def test_a_compiled_block_reports_only_while_it_is_tapped_and_compiles_once_for_all_taps(family):
    model, reported, graphs = build(bare_config(family)), {}, []
    layer, hidden = moe_layers(model)[0], torch.randn(1, 5, 64)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer.block(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )

    def report(number, ids):
        reported["ids"] = ids

    compiled(hidden)
    seen = []
    for block in (layer.block, compiled, compiled):
        reported["ids"] = None
        with tapped([layer], report):
            block(hidden)
        seen.append(reported.pop("ids").tolist())
    compiled(hidden)
    assert (seen, reported, len(graphs)) == ([seen[0]] * 3, {}, 2)
