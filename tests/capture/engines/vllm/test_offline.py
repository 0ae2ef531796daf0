"""`LLM(...)` with the option, in each of the set-ups of offline.py."""

import time

import pytest

import routelake
from tests.capture.engines.vllm.launch import ON_GPU, PYTHON, started
from tests.capture.engines.vllm.models import save_model
from tests.capture.engines.vllm.offline import SETUPS
from tests.s3_server import free_port

pytestmark = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_VLLM_PYTHON to start a vLLM")]

# One GPU cannot hold two ranks, and the others need Triton's kernels or differ only there.
_GPU_ONLY = {"eager", "speculation", "buffered", "sized_by_vllm", "sliding_window", "linear_attention"}
_ELSEWHERE = {"rebalanced"} | ({"tensor_parallel", "expert_parallel"} if ON_GPU else _GPU_ONLY)


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup not in _ELSEWHERE])
def test_the_lake_holds_what_the_engine_routed(setup, tmp_path):
    save_model(tmp_path / "model", SETUPS[setup][0])
    log, processes = tmp_path / "log", str(int(setup != "in_process"))
    start = "fork" if setup == "plain" or not ON_GPU else "spawn"  # our imports must leave CUDA alone
    arguments = ["-m", "tests.capture.engines.vllm.offline", setup, tmp_path]
    with started(
        arguments, log, VLLM_ENABLE_V1_MULTIPROCESSING=processes, VLLM_WORKER_MULTIPROC_METHOD=start
    ) as script:
        status = script.wait(900)
    print(log.read_text()[-12000:])
    assert status == 0
    assert "lacks" in log.read_text()  # our warning of the rows that were cached while suspended
    assert ("copies each layer's expert ids" in log.read_text()) == (setup in ("expert_parallel", "buffered"))
    run, deadline = routelake.Lake(tmp_path / "lake").run("r"), time.monotonic() + 20
    while "last" not in run.request_ids() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert run.get("last").valid[:-1].all()


@pytest.mark.skipif(not ON_GPU, reason="vLLM moves experts only on GPUs")
def test_ids_stay_the_models_own_while_eplb_moves_experts_between_two_ranks(tmp_path):
    """They are started as torchrun would. NCCL lets them share one GPU if it takes them for two hosts."""
    save_model(tmp_path / "model")
    group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    group |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    arguments = ["-m", "tests.capture.engines.vllm.two_ranks", tmp_path]
    with (
        started(arguments, tmp_path / "log", RANK="0", NCCL_HOSTID="first", **group) as first,
        started(arguments, tmp_path / "second.log", RANK="1", NCCL_HOSTID="second", **group),
    ):
        status = first.wait(900)
    print((tmp_path / "log").read_text()[-12000:])
    assert status == 0


def test_every_private_name_is_where_we_expect_it_and_without_the_option_nothing_is_loaded(tmp_path):
    code = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
loaded = {name for name in sys.modules if name.startswith("routelake")}
assert loaded == {"routelake", "routelake.errors", "routelake.plugins", "routelake.plugins.vllm"}, loaded
from routelake.capture.engines.vllm.internals import moved_names
assert not moved_names(), f"this vLLM has no {moved_names()}"
"""
    with started(["-c", code], tmp_path / "log") as script:
        assert script.wait(300) == 0, (tmp_path / "log").read_text()[-3000:]
