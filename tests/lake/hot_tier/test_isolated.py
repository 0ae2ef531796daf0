import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import mooncake_server
from tests.capture.engines.vllm import launch

LIVE = [pytest.mark.live, pytest.mark.skipif(not launch.PYTHON, reason="set ROUTELAKE_VLLM_PYTHON to start a vLLM")]


@pytest.mark.parametrize("file", ["test_answers.py", "test_failures.py", pytest.param("test_in_vllm.py", marks=LIVE)])
def test_on_mooncake_in_a_network_namespace(file, tmp_path):
    if not os.environ.get("ROUTELAKE_REQUIRE_MOONCAKE"):
        if not mooncake_server.INSTALLED:
            pytest.skip("needs routelake[hot-tier]")
        if not shutil.which("unshare") or subprocess.run(mooncake_server.only_loopback("true")).returncode:
            pytest.skip("needs `unshare`, `ip` and the right to make a network namespace")
    command = sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(file), "--basetemp", tmp_path / "inner"
    ended = subprocess.run(mooncake_server.only_loopback(*command), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
