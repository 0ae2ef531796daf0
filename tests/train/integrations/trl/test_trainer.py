"""The real GRPOTrainer, with transformers' generation."""

import os
import pickle
import subprocess
import sys

import datasets
import numpy as np
import peft
import pytest
import torch
import trl

import routelake
from routelake.lake.upkeep.passes import RunUpkeep
from routelake.lake.write.writer import Writer
from routelake.trl import GRPOTrainer
from tests.tiny_models import EOS, tiny_model
from tests.train.integrations.trl.jobs import (
    PROMPTS,
    Witness,
    assert_replayed,
    even_tokens,
    make_trainer,
    of_kind,
    rank_settings,
    routed_natively,
    run_of,
    save_model,
    stored_metrics,
    tokenizer,
)
from tests.train.integrations.trl.tools import with_tools

METRICS = ["replayed_share", "router_mismatch", "k3_kl", "extreme_share", "max_vio", "wait_seconds"]
# Only the first update sees the weights that sampled, so without replay the later ones would route otherwise.
STALE = {"num_iterations": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 4, "max_steps": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def trained(model, folder, **options):
    trainer = make_trainer(model, folder, **options)
    witness = Witness(trainer.model, trainer)
    trainer.train()
    return trainer, witness


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_every_pass_of_the_policy_uses_the_experts_that_sampled(model, tmp_path, checkpointing):
    options = {"gradient_checkpointing": bool(checkpointing), "gradient_checkpointing_kwargs": checkpointing}
    trainer, witness = trained(model, tmp_path, **STALE, **options, pad_to_multiple_of=4)
    assert len(witness.of("update")) == 32 and len(witness.of("no gradients")) == 16
    assert_replayed(witness.of("update") + witness.of("no gradients"), witness.of("generation"))
    assert bool(witness.recomputed) == bool(checkpointing)
    assert logged(trainer, "routelake/replayed_share") == [1] * 4
    for step, mismatch in enumerate(logged(trainer, "routelake/router_mismatch"), 1):
        rows = [(each.used != each.own).any(2)[:-1] for each in witness.of("update") if each.step == step]
        assert mismatch == pytest.approx(np.concatenate(rows).mean()) and (mismatch > 0) == (step > 1)


def test_each_rollout_and_step_is_in_the_lake(model, tmp_path):
    def first_is_even(completion_ids, **_):
        return [None if ids[0] % 2 else 1.0 for ids in completion_ids]

    arguments = {"reward_funcs": [even_tokens, first_is_even]}
    options = {"reward_weights": [1, 0.5], "temperature": 0.7, "top_k": 20, "per_device_train_batch_size": 8}
    trainer, _ = trained(model, tmp_path, arguments=arguments, **options)
    run = run_of(tmp_path)
    routings = run.get_many(run.request_ids())
    assert sorted(routing.step for routing in routings) == [1] * 8 + [2] * 8 and run.attempt == 0
    prompts = {(routing.group, tuple(routing.token_ids[~routing.sampled])) for routing in routings}
    assert len(prompts) == len({routing.group for routing in routings}) == 4
    for routing in routings:
        completion = routing.token_ids[routing.sampled]
        assert set(routing.policy_version[routing.valid]) == {routing.step - 1}
        assert routing.annotations["reward"] == pytest.approx(
            np.mean(completion % 2 == 0) + 0.5 * (1 - completion[0] % 2)
        )
        assert ("reward/first_is_even" in routing.annotations) == (completion[0] % 2 == 0)

    stored = stored_metrics(tmp_path)
    for name in [*(f"routelake/{name}" for name in METRICS), "reward", "loss"]:
        assert [stored[name][1], stored[name][2]] == pytest.approx(logged(trainer, name)), name
    assert max(stored["routelake/k3_kl"].values()) < 1e-8  # the same weights, precision and temperature
    assert [stored[f"routelake/router_mismatch/{layer}"] for layer in range(3)] == [{1: 0, 2: 0}] * 3
    balance = routelake.connect(tmp_path / "_routelake").sql("SELECT step, max(max_vio) FROM layer_balance GROUP BY 1")
    assert dict(balance.fetchall()) == pytest.approx(stored["routelake/max_vio"])


def test_measuring_trains_exactly_as_trl_does_and_shows_more_kl(model, tmp_path):
    plain, _ = trained(model, tmp_path / "plain", trainer=trl.GRPOTrainer, **STALE)
    measured, witness = trained(model, tmp_path / "measured", settings={"mode": "measure"}, **STALE)
    torch.testing.assert_close(measured.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert routed_natively(witness.of("update"))
    assert logged(measured, "routelake/replayed_share") == [0] * 4
    assert [each > 0 for each in logged(measured, "routelake/router_mismatch")] == [False, True, True, True]
    assert [each > 1e-6 for each in logged(measured, "routelake/k3_kl")] == [False, True, True, True]


def test_the_reference_model_and_evaluation_route_natively(model, tmp_path):
    options = {"beta": 0.1, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    rows = datasets.Dataset.from_dict({"prompt": ["w5 w6", "w7 w8 w9"]})
    trainer = make_trainer(model, tmp_path, arguments={"eval_dataset": rows}, **options)
    policy, reference = Witness(trainer.model, trainer), Witness(trainer.ref_model, trainer)
    trainer.train()
    trainer.evaluate()
    assert_replayed(policy.of("update"), policy.of("generation"))
    assert routed_natively(reference.of("no gradients")) and routed_natively(policy.of("evaluation"))
    with pytest.raises(AssertionError):  # by then the policy has moved away from it
        assert_replayed(reference.of("no gradients"), policy.of("generation"))
    assert len(run_of(tmp_path).request_ids()) == 8


def test_lora_replays_and_its_base_model_as_the_reference_does_not(model, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], lora_alpha=64)
    options = {"num_iterations": 2, "max_steps": 4, "beta": 0.1, "gradient_checkpointing": True}
    _, witness = trained(model, tmp_path, arguments={"peft_config": lora}, **options)
    passes = witness.of("no gradients")  # for each batch, the old policy and then the reference
    old, reference = passes[:4] + passes[8:12], passes[4:8] + passes[12:]
    assert_replayed(witness.of("update") + old, witness.of("generation"))
    assert not routed_natively(witness.of("update")) and routed_natively(reference)
    with pytest.raises(AssertionError):
        assert_replayed(reference, witness.of("generation"))


def test_masked_completions_dense_layers_and_mixed_precision(tmp_path):
    model = tiny_model("qwen3_moe", mlp_only_layers=[1])
    options = {"mask_truncated_completions": True, "max_completion_length": 40, "bf16": True, **STALE}
    trainer, witness = trained(model, tmp_path, arguments={"processing_class": tokenizer()}, **options)
    assert 0 < logged(trainer, "completions/clipped_ratio")[0] < 1
    assert_replayed(witness.of("update"), witness.of("generation"))
    assert [name for name in sorted(stored_metrics(tmp_path)) if "mismatch/" in name] == [
        "routelake/router_mismatch/0",
        "routelake/router_mismatch/2",
    ]


def test_each_turn_between_tool_calls_is_replayed_as_it_was_sampled(model, tmp_path, monkeypatch):
    options = {"max_completion_length": 20, "generation_kwargs": {"sequence_bias": [[[EOS], 5.0]]}, "max_steps": 1}
    arguments = with_tools(tokenizer(), monkeypatch.setattr)
    trainer = make_trainer(model, tmp_path, arguments=arguments, per_device_train_batch_size=12, **options)
    for layer in trainer.model.model.layers:  # so that a later turn routes the history otherwise than it was sampled
        layer.mlp.gate.register_forward_pre_hook(lambda _, args: args[0] + torch.randn_like(args[0]))
    witness = Witness(trainer.model, trainer)
    trainer.train()
    assert_replayed(witness.of("update"), witness.of("generation"))
    assert logged(trainer, "routelake/replayed_share") == [1]
    requests = routelake.connect(tmp_path / "_routelake").sql(
        "SELECT count(*), count(parent), count(annotations['reward']) FROM requests GROUP BY episode"
    )
    episodes = requests.fetchall()
    assert len(episodes) == 12 and all(each == (each[0], each[0] - 1, 1) for each in episodes)
    assert {1, 2, 3} <= {turns for turns, _, _ in episodes}


def test_two_processes_replay_their_own_rollouts_and_resume_and_stop_together(model, tmp_path):
    command = [sys.executable, "-m", "tests.train.integrations.trl.two_processes", model, tmp_path]
    alone = {"CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen(command, env=os.environ | alone | settings) for settings in rank_settings(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    seen = [pickle.loads((tmp_path / f"rank-{rank}.pickle").read_bytes()) for rank in range(2)]
    for sequences, stopped in seen:
        assert "-1#3'" in stopped and "missing='native'" in stopped  # only the second process lacked it
        assert_replayed(of_kind(sequences, "update", "no gradients"), of_kind(sequences, "generation"))
    both = [each for sequences, _ in seen for each in of_kind(sequences, "update") if each.step == 2]
    mismatch = np.concatenate([(each.used != each.own).any(2)[:-1] for each in both]).mean()
    assert stored_metrics(tmp_path)["routelake/router_mismatch"][2] == pytest.approx(mismatch) and mismatch > 0
    groups = routelake.connect(tmp_path / "_routelake").sql(
        "SELECT step, attempt, count(annotations['reward']) FROM requests GROUP BY group_id, step, attempt ORDER BY ALL"
    )
    assert groups.fetchall() == [(1, 0, 4)] * 3 + [(3, 1, 4)] * 3


def test_resuming_rewinds_the_run_to_the_checkpoint(model, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    trained(model, tmp_path, max_steps=3, **options)
    run = run_of(tmp_path)
    before = {routing.request_id: routing.step for routing in run.get_many(run.request_ids())}

    trainer = make_trainer(model, tmp_path, max_steps=4, **options)
    witness = Witness(trainer.model, trainer)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_replayed(witness.of("update"), witness.of("generation"))
    after = {routing.request_id: routing.step for routing in run.get_many(run.request_ids())}
    assert sorted(after.values()) == sorted([1, 2, 3, 4] * 4) and run.attempt == 1
    assert {step for key, step in before.items() if key in after} == {1, 2}
    assert sorted(stored_metrics(tmp_path)["routelake/k3_kl"]) == [1, 2, 3, 4]
    assert routelake.Lake(tmp_path / "_routelake").run(tmp_path.name, attempt=0).request_ids() == sorted(before)


def test_a_job_goes_on_when_another_starts_in_its_run(model, tmp_path):
    def reward_while_another_starts(completion_ids, trainer_state, **_):
        if not trainer_state.global_step:
            run_of(tmp_path).rewind(1)
        return even_tokens(completion_ids)

    arguments = {"reward_funcs": reward_while_another_starts}
    trainer, witness = trained(model, tmp_path, arguments=arguments, settings={"timeout": 5})
    assert_replayed(witness.of("update"), witness.of("generation"))
    assert logged(trainer, "routelake/replayed_share") == [1, 1] and not run_of(tmp_path).request_ids()


def test_a_rollup_label_is_the_data_sets_column_of_that_name(model, tmp_path, caplog):
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "words": [len(each.split()) for each in PROMPTS]})
    options = {"settings": {"rollup_labels": ["words", "wrods"]}, "per_device_train_batch_size": 12, "max_steps": 1}
    trained(model, tmp_path, arguments={"train_dataset": rows}, **options)
    routings = run_of(tmp_path).get_many(run_of(tmp_path).request_ids())
    assert [each.labels for each in routings] == [{"words": str((~each.sampled).sum())} for each in routings]
    assert len(routings) == 12 and caplog.text.count("no column 'wrods'") == 1


def test_a_subclass_with_a_loss_of_its_own_is_replayed_or_refused(model, tmp_path):
    class OwnLoss(GRPOTrainer):
        def compute_loss(self, model, inputs, **_):
            ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
            return -self.likelihood(model, ids, mask).mean()

        def likelihood(self, model, ids, mask):
            return self._get_per_token_logps_and_entropies(model, ids, mask, 1)[0]

    class OwnForward(OwnLoss):
        def likelihood(self, model, ids, mask):
            return model(input_ids=ids, attention_mask=mask).logits

    _, witness = trained(model, tmp_path, trainer=OwnLoss, **STALE)
    assert_replayed(witness.of("update"), witness.of("generation"))
    with pytest.raises(routelake.InputError, match="_get_per_token_logps_and_entropies"):
        trained(model, tmp_path, trainer=OwnForward)


def test_a_job_that_fails_does_not_wait_for_a_last_pass_of_upkeep(model, tmp_path, monkeypatch):
    passes = []
    monkeypatch.setattr(RunUpkeep, "tend", lambda self, stopping, is_last: passes.append(is_last))
    with pytest.raises(ZeroDivisionError):
        trained(model, tmp_path, arguments={"reward_funcs": lambda **_: 1 / 0})
    assert True not in passes and len(run_of(tmp_path).request_ids()) == 4


def test_upkeep_keeps_the_last_steps(model, tmp_path):
    trained(model, tmp_path, settings={"keep_steps": 1}, max_steps=3)
    run = run_of(tmp_path)
    assert [routing.step for routing in run.get_many(run.request_ids())] == [3] * 4


@pytest.fixture
def second_samples_are_lost(monkeypatch):
    append = Writer.append
    monkeypatch.setattr(Writer, "append", lambda self, key, *a, **k: key.endswith("#1") or append(self, key, *a, **k))


def test_missing_routing_stops_the_job_before_an_update(model, tmp_path, second_samples_are_lost):
    trainer = make_trainer(model, tmp_path, settings={"timeout": 1})
    with pytest.raises(routelake.RouteLakeError, match=r"#1.*missing='native'"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_missing_routing_can_be_routed_natively_and_is_counted(model, tmp_path, second_samples_are_lost):
    trainer, witness = trained(model, tmp_path, settings={"timeout": 1, "missing": "native"}, num_iterations=2)
    lost = witness.of("generation")[1].tokens
    native = [each for each in witness.of("update") if each.tokens[:-1] == lost[: len(each.tokens) - 1]]
    assert len(native) == 2 and routed_natively(native)
    assert_replayed(
        [each for each in witness.of("update") if each.tokens != native[0].tokens], witness.of("generation")
    )
    num_lost, num_tokens = len(native[0].tokens) - 1, sum(len(each.tokens) - 1 for each in witness.of("update")) / 2
    assert logged(trainer, "routelake/missing_requests") == [1, 0]
    assert logged(trainer, "routelake/missing_tokens") == [num_lost, 0]
    assert logged(trainer, "routelake/replayed_share") == pytest.approx([1 - num_lost / num_tokens] * 2)
    assert logged(trainer, "routelake/wait_seconds")[0] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"arguments": {"rollout_func": print}}, "rollout_func"),
        ({"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
        ({"generation_kwargs": {"num_beams": 2}}, "beam"),
        (
            {"arguments": {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}},
            "[Pp]rompt",
        ),
        ({"settings": {"engine": {"untested_version": True}}}, "untested_version"),
        ({"settings": {"mode": "replya"}}, "mode must be"),
    ],
)
def test_what_cannot_be_replayed_is_refused_by_name(model, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_trainer(model, tmp_path, **options).train()


def test_a_dense_model_is_refused(tmp_path):
    with pytest.raises(routelake.InputError, match=r"LlamaForCausalLM.*dense"):
        make_trainer(tiny_model("llama"), tmp_path, arguments={"processing_class": tokenizer()})
