"""Starting a real vLLM, on the loopback alone. ROUTELAKE_VLLM_PYTHON names the Python of its environment."""

import os
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.capture.engines.processes import process_group
from tests.s3_server import free_port

PYTHON = os.environ.get("ROUTELAKE_VLLM_PYTHON")
ROOT = Path(__file__).parents[4]
ON_GPU = shutil.which("nvidia-smi") is not None
STAND_INS = "tests.capture.engines.vllm.cpu_stand_ins.Extension"

_SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONDONTWRITEBYTECODE": "",  # its environment is installed uncompiled
}


def environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("ROUTELAKE_VLLM_PATH")]))
    settings = os.environ | _SETTINGS | {"PYTHONPATH": path} | more
    settings.pop("TRITON_INTERPRET", None)
    return settings


def started(arguments, log, **settings):
    return process_group([PYTHON, *arguments], log, environment(**settings))


@contextmanager
def serve(model, flags, log, **settings):
    """The server's process, and its URL once it answers."""
    port = free_port()
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    with started(arguments, log, **settings) as server:
        deadline, url = time.monotonic() + 900, f"http://127.0.0.1:{port}"
        while True:
            assert server.poll() is None and time.monotonic() < deadline, Path(log).read_text()[-6000:]
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health", trust_env=False, timeout=60).is_success:
                    break
            time.sleep(0.5)
        yield server, url
