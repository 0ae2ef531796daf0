import numpy as np
import pytest
import torch

from routelake import InputError, ModelShape
from routelake.train import collate, to_megatron, to_nemo_rl, to_skyrl, to_slime, to_verl
from tests.train.samples import new_run, routings

ZERO, DUMMY = [[0, 0], [0, 0]], [[0, 1], [0, 1]]
A0, A1, A2, B0, B1 = ([[0, 0], ids] for ids in ([1, 2], [3, 4], [299, 5], [6, 7], [8, 9]))  # layer 0 is dense


@pytest.fixture(scope="module")
def run():
    run = new_run(shape=ModelShape(2, 300, 2, moe_layers=[1]))
    with run.writer() as writer:
        writer.append("a", [10, 11, 12, 13], [A0, A1, A2], prompt_tokens=1)
        writer.append("b", [20, 21, 22], [B0, B1], prompt_tokens=2)
        writer.append("gap", [10, 11, 12, 13], [A0, [[-1, -1]] * 2, A2], prompt_tokens=1)
        writer.append("forced", [20, 21], [B0, B1])
        writer.append("single", [20], [], prompt_tokens=1)
    return run


def test_verl_gets_prompts_padded_on_the_left_and_responses_on_the_right(run):
    experts = to_verl(run.get_many(["a", "b"]), 3, 3)["routed_experts"]
    assert experts.dtype == torch.int16
    assert experts.tolist() == [[ZERO, ZERO, A0, A1, A2, ZERO], [ZERO, B0, B1, ZERO, ZERO, ZERO]]
    assert to_verl([run.get("a")], 1, 1)["routed_experts"].tolist() == [[A0, A1]]


def test_verl_never_guesses_or_cuts_a_prompt(run):
    with pytest.raises(InputError, match="'b' has a prompt of 2 tokens"):
        to_verl([run.get("b")], 1, 4)
    with pytest.raises(InputError, match="pass prompt_tokens"):
        to_verl([run.get("forced")], 2, 2)
    assert to_verl([run.get("forced")], 2, 2, prompt_tokens=[1])["routed_experts"].tolist() == [[ZERO, B0, B1, ZERO]]


def test_slime_gets_exactly_one_row_less_than_tokens(run):
    arrays = to_slime(run.get_many(["a", "forced", "single"]))["rollout_routed_experts"]
    assert [array.tolist() for array in arrays] == [[A0, A1, A2], [B0], []]
    assert (arrays[2].shape, arrays[2].dtype) == ((0, 2, 2), np.int32)
    assert to_slime([run.get("a", positions=slice(3))])["rollout_routed_experts"][0].tolist() == [A0, A1]


def test_skyrl_gets_left_padding_and_a_mask_of_the_dummy_rows(run):
    layout = to_skyrl(run.get_many(["a", "b"]))
    assert layout["rollout_expert_indices"].tolist() == [[A0, A1, A2, DUMMY], [DUMMY, B0, B1, DUMMY]]
    assert layout["router_padding_mask"].tolist() == [[False, False, False, True], [True, False, False, True]]


def test_nemo_rl_gets_minus_one_in_a_gap(run):
    tensors = to_nemo_rl(run.get_many(["gap", "forced", "single"]))["routed_experts"]
    assert [tensor.tolist() for tensor in tensors] == [[A0, [[-1, -1]] * 2, A2, DUMMY], [B0, B1], [DUMMY]]


@pytest.mark.parametrize(
    "second_row",
    [
        lambda requests, **fill: to_verl(requests, 1, 3, **fill)["routed_experts"][0, 1, 1],
        lambda requests, **fill: to_slime(requests, **fill)["rollout_routed_experts"][0][1, 1],
        lambda requests, **fill: to_skyrl(requests, **fill)["rollout_expert_indices"][0, 1, 1],
        lambda requests, **fill: to_megatron(collate(requests), **fill)[0][1],
    ],
)
def test_a_layout_that_cannot_mask_a_gap_raises_unless_filler_is_asked_for(run, second_row):
    with pytest.raises(InputError, match="'gap' has no routing at position 1"):
        second_row([run.get("gap")])
    filler = second_row([run.get("gap")], fill_gaps=True).tolist()
    assert len(set(filler)) == 2 and set(filler) <= set(range(300))


@pytest.mark.parametrize("part", [{"layers": [1]}, {"positions": slice(1, None)}])
def test_a_part_of_a_request_is_refused(part):
    with pytest.raises(InputError, match="read in part"):
        to_slime(routings([5], **part))


def test_megatron_gets_tokens_position_by_position_and_its_share_of_them(run):
    batch = collate(run.get_many(["a", "b"]))
    [ids] = to_megatron(batch, sequence_parallel=(0, 2))
    assert (ids.tolist(), ids.dtype) == ([A0[1], B0[1], A1[1], B1[1]], torch.int64)
    assert to_megatron(batch, sequence_parallel=(1, 2))[0][0].tolist() == A2[1]
    with pytest.raises(InputError, match="do not divide among 3"):
        to_megatron(batch, sequence_parallel=(0, 3))


def test_rows_stay_under_their_tokens_when_the_trainer_appends_an_eos_or_cuts_the_end(run):
    requests = run.get_many(["a", "b"])
    ids = torch.tensor([[0, 0, 10, 11, 12], [0, 20, 21, 22, 2]])
    trainers = {"attention_mask": ids != 0, "input_ids": ids}
    skyrl = to_skyrl(requests, **trainers)
    assert skyrl["rollout_expert_indices"].tolist() == [[DUMMY, DUMMY, A0, A1, A2], [DUMMY, B0, B1, DUMMY, DUMMY]]
    assert skyrl["router_padding_mask"].int().tolist() == [[1, 1, 0, 0, 0], [1, 0, 0, 1, 1]]
    verl = to_verl(requests, 3, 2, **trainers)["routed_experts"]
    assert verl.tolist() == [[ZERO, ZERO, A0, A1, A2], [ZERO, B0, B1, DUMMY, ZERO]]

    sequences = [[10, 11, 12], [20, 21, 22, 7, 2]]
    slime = to_slime(requests, token_ids=sequences)["rollout_routed_experts"]
    assert [each.tolist() for each in slime] == [[A0, A1], [B0, B1, DUMMY, DUMMY]]
    nemo, native = to_nemo_rl(requests, token_ids=sequences)["routed_experts"], [[-1, -1]] * 2
    assert [each.tolist() for each in nemo] == [[A0, A1, A2], [B0, B1, native, native, DUMMY]]


@pytest.mark.parametrize(
    ("lay_out", "cause"),
    [
        (lambda a: to_skyrl(a, attention_mask=[[1] * 3], input_ids=[[11, 12, 13]]), "position 0: .* token 11"),
        (lambda a: to_verl(a, 1, 3, input_ids=[[10, 12, 12, 13]]), "position 1: .* token 12"),
        (lambda a: to_slime(a, token_ids=[[1, 10, 11, 12, 13]]), "position 0"),
        (lambda a: to_nemo_rl(a, token_ids=[[10], [10]]), "2 sequences for 1 requests"),
        (lambda a: to_skyrl(a, attention_mask=[[1, 0, 1, 1]]), "padding between"),
        (lambda a: to_skyrl(a, attention_mask=[[1], [1]]), "2 rows for 1 requests"),
        (lambda a: to_verl(a, 2, 2, attention_mask=[[1] * 5]), "not 4 columns"),
    ],
)
def test_a_trainers_tokens_that_are_not_the_lakes_are_refused(run, lay_out, cause):
    with pytest.raises(InputError, match=cause):
        lay_out([run.get("a")])


def test_verls_default_trainer_gets_a_jagged_tensor_of_its_own_lengths(run):
    input_ids = torch.nested.as_nested_tensor(
        [torch.tensor([10, 11]), torch.tensor([20, 21, 22, 2])], layout=torch.jagged
    )
    for layout in ((), (3, 3)):
        experts = to_verl(run.get_many(["a", "b"]), *layout, input_ids=input_ids)["routed_experts"]
        assert (experts.layout, experts.dtype) == (torch.jagged, torch.int16)
        assert [each.tolist() for each in experts.unbind()] == [[A0, A1], [B0, B1, DUMMY, ZERO]]
    assert to_verl([run.get("b")])["routed_experts"].values().tolist() == [B0, B1, ZERO]
    with pytest.raises(InputError, match="'gap' has no routing at position 1"):
        to_verl([run.get("gap")])
    with pytest.raises(InputError, match="'b', position 0: the trainer has token 10"):
        to_verl(run.get_many(["b", "a"]), input_ids=input_ids)
