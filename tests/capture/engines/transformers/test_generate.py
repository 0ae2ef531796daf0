import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, DynamicCache, StoppingCriteria

from routelake.capture import model_shape, ranks_slots, record_generate
from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from tests.capture.hooks import router_outputs, stacked
from tests.kernels.common import DEVICE
from tests.tiny_models import EOS, FAMILIES, PAD, tiny_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13], [20, 21, 22, 23]]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def padded(prompts=PROMPTS):
    width = max(map(len, prompts))
    input_ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def record(lake, model, num_sequences=3, **options):
    run = lake.create_run("run", model_shape(model))
    ids = [f"r{row}" for row in range(num_sequences)]
    torch.manual_seed(0)
    with run.writer() as writer, record_generate(model, writer) as recording:
        output = recording.generate(request_ids=ids, **options)
    return run.get_many(ids), output


def by_column(passes, batch_size):
    """[B, columns, L, K], from passes that each took the next columns of a padded batch."""
    return torch.cat([stacked(one).unflatten(0, (batch_size, -1)) for one in passes], 1).numpy()


def assert_exact(routing, sequence, experts, num_padding, num_tokens):
    """`sequence` and `experts` are one row of the padded batch."""
    assert routing.token_ids.tolist() == sequence[num_padding : num_padding + num_tokens].tolist()
    assert routing.valid.tolist() == [True] * (num_tokens - 1) + [False]
    np.testing.assert_array_equal(routing.experts[:-1], experts[num_padding : num_padding + num_tokens - 1])
    assert routing.complete


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_samples_with_early_stops_match_the_routers_own_outputs(lake, family):
    model, stops = tiny_model(family).to(DEVICE), [EOS, 30, 31, 32, 33, 34]
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 12, "temperature": 1.5}
    with router_outputs(model) as passes:
        routings, output = record(
            lake, model, 6, **padded(), **options, eos_token_id=stops, return_dict_in_generate=True, output_logits=True
        )
    experts, logprobs, lengths = by_column(passes, 6), torch.stack(output.logits, 1).log_softmax(2).cpu(), set()
    for row, routing in enumerate(routings):
        num_prompt, reply = len(PROMPTS[row // 2]), output.sequences[row, 7:].tolist()
        num_new = next((index + 1 for index, token in enumerate(reply) if token in stops), 12)
        assert_exact(routing, output.sequences[row], experts[row], 7 - num_prompt, num_prompt + num_new)
        assert np.isnan(routing.logprobs[:num_prompt]).all()
        np.testing.assert_allclose(routing.logprobs[num_prompt:], logprobs[row, range(num_new), reply[:num_new]], 1e-4)
        lengths.add(num_new)
    assert len(lengths) > 1


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 3}, {"cache_implementation": "static"}], ids=str)
def test_chunked_prefill_and_a_static_cache_are_recorded(lake, options):
    model = tiny_model("qwen3_moe").to(DEVICE)
    with router_outputs(model) as passes:
        routings, output = record(
            lake, model, **padded(), max_new_tokens=20, min_new_tokens=20, disable_compile=True, **options
        )
    for row, routing in enumerate(routings):
        assert_exact(routing, output[row], by_column(passes, 3)[row], 7 - len(PROMPTS[row]), len(PROMPTS[row]) + 20)


def test_without_a_kv_cache_each_token_keeps_its_first_pass(lake):
    model = tiny_model("mixtral").to(DEVICE)
    with router_outputs(model) as passes:
        routings, output = record(lake, model, **padded(), max_new_tokens=4, min_new_tokens=4, use_cache=False)
    grids = [by_column([one], 3) for one in passes]
    experts = np.concatenate([grids[0], *(grid[:, -1:] for grid in grids[1:])], 1)
    for row, routing in enumerate(routings):
        assert_exact(routing, output[row], experts[row], 7 - len(PROMPTS[row]), len(PROMPTS[row]) + 4)


def test_a_compiled_model_is_recorded_even_if_it_was_compiled_before_and_is_left_as_it_was(lake):
    model = tiny_model("qwen3_moe", num_hidden_layers=2, experts_implementation="batched_mm").to(DEVICE)
    options = {**padded(), "max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": "static"}
    with router_outputs(model) as passes:
        expected = model.generate(**options, disable_compile=True)
    config = CompileConfig(fullgraph=True, **({} if DEVICE.type == "cuda" else {"backend": "eager", "mode": None}))
    config._compile_all_devices = True
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    model.generate(**options, compile_config=config)
    routings, output = record(lake, model, **options, compile_config=config)
    assert torch.equal(model.generate(**options, compile_config=config), expected)
    assert graphs["unique_graphs"] - before == 2  # one without the recorder and one with it
    for row, routing in enumerate(routings):
        assert_exact(routing, output[row], by_column(passes, 3)[row], 7 - len(PROMPTS[row]), len(PROMPTS[row]) + 6)


def test_a_sequence_ends_where_the_callers_own_criteria_stop_it(lake):
    class StopSecondEarly(StoppingCriteria):
        calls = 0

        def __call__(self, input_ids, scores, **kwargs):
            self.calls += 1
            return torch.tensor([False, self.calls == 2, False], device=input_ids.device)

    criteria = StopSecondEarly()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "stopping_criteria": [criteria]}
    routings, _ = record(lake, tiny_model("olmoe").to(DEVICE), **padded(), **options)
    assert [len(routing.token_ids) for routing in routings] == [7 + 5, 2 + 2, 4 + 5]
    assert [routing.valid.sum() for routing in routings] == [11, 3, 8]
    assert criteria.calls == 5


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the only name that older releases know
def test_tokens_in_the_callers_own_kv_cache_are_missing_and_the_rest_exact(lake):
    model, inputs = tiny_model("mixtral").to(DEVICE), padded(PROMPTS[:1])
    cache = DynamicCache(config=model.config)
    with router_outputs(model) as passes, torch.no_grad():
        model(inputs["input_ids"][:, :4], past_key_values=cache)
        (routing,), _ = record(lake, model, 1, **inputs, past_key_values=cache, max_new_tokens=3, min_new_tokens=3)
    assert routing.valid.tolist() == [False] * 4 + [True] * 5 + [False]
    np.testing.assert_array_equal(routing.experts[4:9], by_column(passes, 1)[0, 4:])


def test_several_calls_keep_their_own_metadata_and_recording_does_not_change_the_samples(lake):
    model = tiny_model("granitemoe").to(DEVICE)
    options = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4}
    torch.manual_seed(1)
    expected = model.generate(**padded(), **options)
    attributes = [set(vars(module)) for module in model.modules()]
    run = lake.create_run("run", model_shape(model))
    with run.writer() as writer, record_generate(model, writer) as recording:
        pair = {"request_ids": ["a", "b"], "groups": ["g"], "labels": [{"domain": "math"}], "num_return_sequences": 2}
        recording.generate(**padded(PROMPTS[1:2]), **pair, step=3, policy_version=7, **options)
        torch.manual_seed(1)
        output = recording.generate(**padded(), request_ids=["c", "d", "e"], step=4, policy_version=8, **options)
    assert torch.equal(output, expected)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert (recording.counters.requests, recording.counters.rows_captured) == (5, 5 + 5 + 10 + 5 + 7)
    assert [set(run.get(name).policy_version[:-1]) for name in "bc"] == [{7}, {8}]
    b, c = run.get_many(["b", "c"])
    assert (b.group, b.labels, b.step) == ("g", {"domain": "math"}, 3)
    assert (c.group, c.step, c.finish_reason) == (None, 4, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"request_ids": ["a", "b"]}, "2 request_ids were given for 3 returned sequences"),
        ({"request_ids": ["a", "a", "b"]}, "must all differ"),
        ({"request_ids": "abc"}, "list of non-empty strings"),
        ({"groups": ["g"]}, "groups must be a list with one entry for each of 3 prompts"),
        ({"policy_version": "v1"}, "policy version must be an integer"),
    ],
)
def test_a_call_that_cannot_be_recorded_is_refused_and_the_next_one_works(lake, options, message):
    model = tiny_model("mixtral").to(DEVICE)
    run = lake.create_run("run", model_shape(model))
    good = {**padded(), "request_ids": ["a", "b", "c"], "max_new_tokens": 2}
    with run.writer() as writer, record_generate(model, writer) as recording:
        with pytest.raises(InputError, match=message):
            recording.generate(**{**good, **options})
        recording.generate(**good)
    assert (recording.counters.requests, recording.counters.rows_missing) == (3, 0)


def test_a_layer_whose_experts_never_run_is_named(lake):
    model = tiny_model("mixtral").to(DEVICE)
    model.model.layers[1].mlp.forward = lambda hidden_states: hidden_states  # as a fused kernel would replace it
    with pytest.raises(InputError, match="layer 1 handed over no ids"):
        record(lake, model, **padded(), max_new_tokens=2)


def test_a_run_of_another_shape_is_refused(lake):
    with (
        lake.create_run("run", ModelShape(3, 16, 2)).writer() as writer,
        pytest.raises(InputError, match=r"8 experts.*16 experts"),
        record_generate(tiny_model("mixtral"), writer),
    ):
        pass


@pytest.mark.granite
def test_the_real_granite_matches_its_routers_own_outputs(lake):
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    inputs = tokenizer(["The capital of France is", "2 + 2 ="], padding=True, return_tensors="pt")
    assert model_shape(model) == ModelShape(24, 32, 8)
    assert ranks_slots(model)
    with router_outputs(model) as passes:
        routings, output = record(lake, model, 2, **inputs, max_new_tokens=4, min_new_tokens=4)
    for row, routing in enumerate(routings):
        mask = inputs["attention_mask"][row]
        assert_exact(routing, output[row], by_column(passes, 2)[row], int((mask == 0).sum()), int(mask.sum()) + 4)
    assert "Paris" in tokenizer.decode(routings[0].token_ids)
