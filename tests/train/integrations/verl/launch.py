"""Starting real verl on a CPU. ROUTELAKE_VERL_PYTHON names the Python of its environment."""

import json
import os
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from tests.capture.engines.processes import process_group
from tests.capture.engines.vllm import launch as vllm
from tests.capture.engines.vllm.models import save_model
from tests.cluster.ray_cluster import SETTINGS as RAY_SETTINGS

PYTHON = os.environ.get("ROUTELAKE_VERL_PYTHON")
LIVE = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_VERL_PYTHON: see .ci/verl-env")]
HERE = vllm.ROOT.joinpath(*__package__.split("."))
AGENTS = ["single_turn_agent", "tool_agent", "scripted"]
RESPONSE_LENGTH = 40

_TEMPLATE = "{% for m in messages %}w2 {{ m.content }} w4 {% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
_FP32 = "{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}"


def run(module, arguments, folder):
    """Runs a module of this package to its end. Returns its exit status and its output."""
    (folder / "witness").mkdir(exist_ok=True)
    # The paths of Ray's sockets must be short, and it writes a token into the home folder.
    with tempfile.TemporaryDirectory() as home:
        settings = vllm.environment(
            **RAY_SETTINGS,
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
            RAY_worker_niceness="0",
            PYTHONDONTWRITEBYTECODE="",  # a dozen processes import what the environment has not compiled
            RAY_TMPDIR=home,
            HOME=home,
            WANDB_MODE="disabled",
            HF_HUB_DISABLE_TELEMETRY="1",
            TORCHDYNAMO_DISABLE="1",
            ROUTELAKE_SPOOL=str(folder / "spool"),
            ROUTELAKE_WITNESS=str(folder / "witness"),
            VERL_FILE_LOGGER_PATH=str(folder / "metrics.jsonl"),
            VERL_ENGINE_DEVICE="cuda",  # the name under which verl has registered its FSDP engine
            VERL_USE_EXTERNAL_MODULES=f"{__package__}.cpu,{__package__}.witness",
        )
        command = [PYTHON, "-m", f"{__package__}.{module}", *arguments]
        with process_group(command, folder / "log", settings, folder) as process:
            return process.wait(1500), (folder / "log").read_text()


def save_tiny_moe(folder):
    """Three MoE layers of 32 experts, and a dense one."""
    save_model(folder, hidden_size=128, moe_intermediate_size=32, intermediate_size=64, head_dim=32)
    names = {5: "\n", 511: "<|im_end|>"}  # verl puts the first after the second, in a Qwen's turns
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({names.get(n, f"w{n}"): n for n in range(512)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    special = {"eos_token": "w0", "pad_token": "w0", "chat_template": _TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def prepare(folder):
    """The model, the prompts and the agent loops of a job."""
    save_tiny_moe(folder / "model")
    random = np.random.default_rng(0)
    for name, count in {"train": 24, "validation": 2}.items():
        rows = [
            {
                "prompt": [{"role": "user", "content": " ".join(f"w{n}" for n in random.integers(20, 400, 20 + row))}],
                "agent_name": AGENTS[row % 3],
                "data_source": name,
                "ability": f"{AGENTS[row % 3]} skills",
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": row},
            }
            for row in range(count)
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
    (folder / "agents.yaml").write_text(json.dumps([{"name": "scripted", "_target_": f"{__package__}.task.Scripted"}]))


def overrides(folder, **more):
    """A small GRPO job with a reference policy. The engine computes in bfloat16, and the trainer in float32."""
    sections = {
        "data": {
            "train_files": folder / "train.parquet",
            "val_files": folder / "validation.parquet",
            "train_batch_size": 3,
            "max_prompt_length": 64,
            "max_response_length": RESPONSE_LENGTH,
            "shuffle": False,
            "dataloader_num_workers": 0,
        },
        "algorithm": {"adv_estimator": "grpo"},
        "actor_rollout_ref.model": {"path": folder / "model", "+override_config.attn_implementation": "packed"},
        "actor_rollout_ref.actor": {
            "optim.lr": 1e-3,
            "ppo_mini_batch_size": 3,
            "use_dynamic_bsz": True,
            "ppo_max_token_len_per_gpu": 200,
            "use_kl_loss": True,
            "+fsdp_config.mixed_precision": _FP32,
        },
        "actor_rollout_ref.ref": {"+fsdp_config.mixed_precision": _FP32},
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "n": 3,
            "tensor_model_parallel_size": 1,
            "enforce_eager": True,
            "free_cache_engine": False,
            "+enable_sleep_mode": False,
            "max_model_len": 256,
            "max_num_seqs": 16,
            "max_num_batched_tokens": 256,
            "gpu_memory_utilization": 0.02,
            "+engine_kwargs.vllm": "{kv_cache_memory_bytes:33554432,block_size:32,enable_return_routed_experts:true}",
            "checkpoint_engine.update_weights_bucket_megabytes": 16,
            "agent.num_workers": 1,
            "agent.agent_loop_config_path": folder / "agents.yaml",
            "multi_turn.function_tool_path": HERE / "tools.py",
            "multi_turn.format": "last_token",
        },
        "reward": {"num_workers": 1, "custom_reward_function.path": HERE / "reward.py"},
        "transfer_queue.backend.SimpleStorage": {"num_data_storage_units": 1},
        "trainer": {
            "device": "cpu",
            "n_gpus_per_node": 1,
            "logger": "[console,file]",
            "experiment_name": "grpo",
            "total_training_steps": 2,
            "val_before_train": False,
            "test_freq": 2,
            "rollout_data_dir": folder / "rollouts",
            "default_local_dir": folder / "checkpoints",
        },
        "ray_kwargs.ray_init": {
            "num_cpus": 12,
            "+num_gpus": 2,
            "+address": "local",
            "+_node_ip_address": "127.0.0.1",
            "+include_dashboard": False,
            "+object_store_memory": 200 << 20,
        },
    }
    flat = {
        f"{'+' * name.startswith('+')}{section}.{name.lstrip('+')}": value
        for section, values in sections.items()
        for name, value in values.items()
    }
    return [f"{name}={value}" for name, value in (flat | more).items()]
