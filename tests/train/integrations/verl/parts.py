"""Checks against single parts of verl and SkyRL, in their environment: python -m ...parts NAMES

Each one's verdict goes to a file of its name.
"""

import os
import sys
import traceback
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hydra
import numpy as np
import torch
import typing_extensions
from tensordict import NonTensorStack, TensorDict

import routelake
from routelake.train import to_skyrl, to_verl
from routelake.train.integrations.job.fetching import fit
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.layouts import jagged
from routelake.train.integrations.verl import internals
from routelake.train.integrations.verl.samples import KEYS, Sample
from tests.s3_server import free_port
from tests.train.samples import SHAPE, append, content, new_run, routings

FOLDER = Path.cwd()


def compose(*overrides, name="ppo_trainer"):
    common = [f"actor_rollout_ref.model.path={FOLDER / 'model'}", "actor_rollout_ref.rollout.name=vllm"]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose(name, [*common, *overrides])


def refusal(make, *arguments):
    try:
        make(*arguments)
    except routelake.RouteLakeError as error:
        return str(error)
    raise AssertionError(f"{arguments} was accepted")


def names():
    for part in ("driver", "fsdp", "vllm", "megatron"):
        assert not (moved := internals.moved(part)), f"this verl has no {moved}: see {internals.__file__}"
    internals.NAMES["made up"] = {"verl:DataProto.gone": (), "verl:DataProto.chunk": ("chunks", "renamed")}
    assert "no verl:DataProto.gone, verl:DataProto.chunk(renamed)" in refusal(internals.check, "made up")


def option():
    from verl.trainer.ppo.v1 import PPOTrainerSync

    assert not hasattr(PPOTrainerSync(compose()), "routelake")
    PPOTrainerSync(compose(f"+routelake={FOLDER / 'lake'}", "trainer.experiment_name=named"))
    assert routelake.Lake(FOLDER / "lake").run("named").shape == routelake.ModelShape(4, 32, 4, (0, 2, 3))
    for mode, expected in {"replay": "R3", "measure": "disabled"}.items():
        config = compose(f"+routelake={{lake:{FOLDER / 'lake'},mode:{mode}}}", "model_engine=megatron")
        assert PPOTrainerSync(config).config.actor_rollout_ref.actor.megatron.router_replay.mode == expected


def evaluation():
    """The run is rewound if and only if verl goes on to train."""
    from verl.trainer.ppo.v1 import PPOTrainerSync

    for before, attempt in [(True, 0), (False, 1)]:
        options = [f"+routelake={FOLDER / 'evaluated'}", "trainer.val_only=True", f"trainer.val_before_train={before}"]
        with mock.patch.object(PPOTrainerSync, "fit"), mock.patch("routelake.train.integrations.verl.driver.ray"):
            trainer = PPOTrainerSync(compose(*options))
            trainer.global_steps = 3
            trainer.fit(SimpleNamespace(agent_loop_workers=[mock.Mock(__ray_call__=mock.Mock())]))
        assert routelake.Lake(FOLDER / "evaluated").run(trainer.config.trainer.experiment_name).attempt == attempt


def refusals():
    from verl.trainer.ppo.v1 import PPOTrainerColocateAsync, PPOTrainerSync
    from verl.workers.rollout.llm_server import LLMServerManager

    on = f"+routelake.lake={FOLDER / 'refused'}"
    for *others, setting in [
        ["actor_rollout_ref.rollout.name=trtllm"],
        ["actor_rollout_ref.rollout.disaggregation.enabled=True"],
        ["actor_rollout_ref.rollout.enable_rollout_routing_replay=True"],
        ["actor_rollout_ref.actor.strategy=veomni"],
        ["model_engine=megatron", "actor_rollout_ref.actor.megatron.router_replay.mode=R2"],
        ["skip.rollout_tq.enable=True"],
    ]:
        assert setting in refusal(PPOTrainerSync, compose(on, *others, setting))
    asynchronous = [on, "trainer.v1.trainer_mode=colocate_async", "trainer.save_freq=20", "+routelake.keep_steps=28"]
    assert "keep more than 28 steps" in refusal(PPOTrainerColocateAsync, compose(*asynchronous))
    unbounded = "trainer.v1.sampler.max_off_policy_threshold=null"
    assert unbounded in refusal(PPOTrainerColocateAsync, compose(*asynchronous, unbounded))
    assert "no setting 'mod'" in refusal(PPOTrainerSync, compose(on, "+routelake.mod=measure"))
    assert "trainer.use_v1=True" in refusal(LLMServerManager, compose(on), object())
    assert not (FOLDER / "refused").exists()


def queue():
    """A real TransferQueue, as a job without routelake left it in its checkpoint, and with one trajectory of ours."""
    import ray
    import transfer_queue as tq

    from routelake.train.integrations.verl.driver import send_plans

    with (run := new_run(FOLDER / "queued")).writer() as writer:
        append(writer, "a")
    local = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    with mock.patch("ray._private.node.Node.start_api_server"):  # as in job.py
        ray.init(num_cpus=4, object_store_memory=100 << 20, **local)
    tq.init(compose("transfer_queue.backend.SimpleStorage.num_data_storage_units=1").transfer_queue)
    names, tags = ["old_0_0", "new_0_0"], [{"seq_len": 6}] * 2
    tq.kv_batch_put(names, "train", TensorDict({"input_ids": torch.ones(2, 6)}, 2), tags)
    tq.kv_batch_put(names[1:], "train", TensorDict({KEYS: NonTensorStack('[["a", 6]]')}, 1))
    batch = tq.KVBatchMeta(keys=names, tags=tags, partition_id="train")
    old, new = send_plans(batch, run, Settings(lake="", run="run", missing="native"), Tally())
    assert old == Sample("old_0_0", None, 6) and new.plan.request_id == "a"
    assert "a job without routelake" in refusal(send_plans, batch, run, Settings(lake="", run="run"), Tally())
    tq.close()
    ray.shutdown()


def megatron():
    """From our tensor, through verl's own functions, to the routers that verl has patched."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter
    from verl.workers.engine.megatron import transformer_impl as engine

    from routelake.train.integrations.verl.megatron import MegatronReplay

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    torch.distributed.init_process_group("gloo", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    engine.apply_router_replay_patch()
    sizes = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 2, "moe_ffn_hidden_size": 8}
    routing = {"num_moe_experts": 16, "moe_router_topk": 2, "moe_router_load_balancing_type": "none"}
    config = TransformerConfig(**sizes, **routing, moe_enable_routing_replay=True)
    groups = SimpleNamespace(tp=None, cp=None, tp_cp=None, tp_dp_cp=None)
    model = torch.nn.ModuleList(TopKRouter(config, groups) for _ in SHAPE.moe_layers)
    for router, layer in zip(model, SHAPE.moe_layers, strict=True):
        router.set_layer_number(layer + 1)
    engine.set_model_router_replay_action(model, engine.RouterReplayAction.REPLAY_FORWARD)

    def check(routed_experts, input_ids, expected):
        """`expected` has, for each token of the row, its recorded ids or None."""
        mask = engine.build_r3_replay_mask(input_ids, jagged([torch.ones(2)] * len(input_ids)))
        aligned = engine.align_r3_router_replay_data(routed_experts, input_ids)
        engine.set_router_replay_data(aligned, None, config, 0, replay_mask=mask, local_cp_size=None, model=model)
        for column, router in enumerate(model):
            logits = torch.randn(len(expected), 1, 16)
            taken = router.routing(logits)[1].nonzero()[:, 1].view(-1, 2).tolist()
            best = logits[:, 0].topk(2).indices.tolist()
            assert taken == [
                sorted(own if row is None else row[column]) for row, own in zip(expected, best, strict=True)
            ]

    (first, first_rows, _), (second, second_rows, _) = content("r0", 6), content("r1", 5)
    input_ids = jagged([torch.tensor(first), torch.tensor(second)])
    recipe = to_verl(routings([6, 5]), input_ids=input_ids)["routed_experts"]
    check(recipe, input_ids, [*first_rows, None, *second_rows, None])

    sequences = [first, np.append(second, [7, 8])]
    input_ids, tally = jagged(list(map(torch.tensor, sequences))), Tally()
    data = TensorDict({"input_ids": input_ids}, batch_size=2)
    replay = MegatronReplay(SimpleNamespace(is_mp_src_rank_with_outputs=lambda: True), SHAPE, True)
    with replay.over(data, list(map(fit, routings([6, 5], gaps={0: 2}), sequences)), tally):
        expected = [*first_rows[:2], None, *first_rows[3:], None, *second_rows, None, None, None]
        check(data["routed_experts"], input_ids, expected)
    assert (tally.replayed_tokens, tally.tokens) == (8, 11)


def skyrl():
    """Our layout equals what SkyRL makes of an engine's own routing, also after an EOS that it appended."""
    typing.TypedDict = typing_extensions.TypedDict  # SkyRL is for Python 3.12, and pydantic refuses 3.11's
    from skyrl.backends.skyrl_train.utils.packed_tensor import PackedTensor
    from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors, make_router_padding_mask

    tokens, rows, _ = zip(content("r0", 6), content("r1", 4), strict=True)
    prompts, responses = [each[:2].tolist() for each in tokens], [tokens[0][2:].tolist(), [*tokens[1][2:].tolist(), 1]]
    ones = [[1] * len(each) for each in responses]
    engines = [np.pad(each, [(0, 0), (1, 0), (0, 0)]).astype(np.int16) for each in rows]  # layer 0 is dense
    sequences, mask, *_, theirs, _ = convert_prompts_responses_to_batch_tensors(
        0, prompts, responses, ones, ones, rollout_expert_indices=engines
    )
    layout = to_skyrl(routings([6, 4]), attention_mask=mask, input_ids=sequences)
    ours = PackedTensor.from_segments(layout["rollout_expert_indices"][mask.bool()].split(mask.sum(1).tolist()))
    assert torch.equal(ours.values, theirs.values) and torch.equal(ours.cu_seqlens, theirs.cu_seqlens)
    assert torch.equal(layout["router_padding_mask"], make_router_padding_mask(mask, [5, 3]))


if __name__ == "__main__":
    sys.path.append(str(Path(sys.prefix) / "others"))
    for name in sys.argv[1:]:
        try:
            globals()[name]()
            verdict = "passed"
        except Exception:
            verdict = traceback.format_exc()
        (FOLDER / f"{name}.0").write_text(verdict)
