"""verl's server for SGLang, in an environment that is SGLang's with verl's packages after it."""

import os
from pathlib import Path

import pytest

from tests.capture.engines.processes import process_group
from tests.capture.engines.sglang import live
from tests.cluster.ray_cluster import SETTINGS as RAY_SETTINGS
from tests.train.integrations.verl import launch

pytestmark = [*launch.LIVE, *live.LIVE, pytest.mark.live_full]


def site_packages(python):
    return str(next(Path(python).parents[1].glob("lib/*/site-packages")))


def test_sglang_records_the_turns_of_an_agent_loop_under_verls_server(tmp_path):
    live.save_model(tmp_path / "model")
    engine = ",".join(f"{name}:{value}" for name, value in live.ON_A_CPU.items())
    overrides = {
        "model.path": tmp_path / "model",
        "rollout.name": "sglang",
        "rollout.load_format": "auto",
        "rollout.tensor_model_parallel_size": 1,
        "rollout.enforce_eager": True,
        "rollout.engine_kwargs.sglang": f"{{{engine},enable_memory_saver:false}}",
        "model.override_config.attn_implementation": "sdpa",
    }
    settings = live.environment(
        tmp_path,
        **RAY_SETTINGS,
        ROUTELAKE_LAKE="",
        ROUTELAKE_RUN="",
        OVERRIDES=" ".join(f"++actor_rollout_ref.{name}={value}" for name, value in overrides.items()),
        VERL_USE_EXTERNAL_MODULES=f"{__package__}.cpu",
    )
    settings["PYTHONPATH"] += os.pathsep + os.pathsep.join(map(site_packages, [live.PYTHON, launch.PYTHON]))
    command = [live.PYTHON, "-m", f"{__package__}.sglang_server"]
    with process_group(command, tmp_path / "log", settings, tmp_path) as process:
        process.wait(900)
    assert (tmp_path / "verdict").exists(), (tmp_path / "log").read_text()[-6000:]
