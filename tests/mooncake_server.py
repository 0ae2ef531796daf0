"""Mooncake's master for tests and benchmarks. It and its clients listen on all addresses, so see `only_loopback`."""

import importlib.util
import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from tests.s3_server import free_port

INSTALLED = importlib.util.find_spec("mooncake")
IS_ISOLATED = os.environ.get("ROUTELAKE_ONLY_LOOPBACK") == "1"


def only_loopback(*command):
    """That command, in a network namespace of its own."""
    script = 'ip link set lo up && ROUTELAKE_ONLY_LOOPBACK=1 exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *map(str, command)]


class Master:
    def __init__(self, *flags):
        assert IS_ISOLATED
        self.port, self._flags = free_port(), flags
        self.url = f"mooncake://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        program = Path(INSTALLED.origin).with_name("mooncake_master")
        metrics_port = free_port()
        flags = f"--rpc_port={self.port}", f"--metrics_port={metrics_port}", "--rpc_thread_num=2"
        self.process = subprocess.Popen([program, *flags, *self._flags], stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(OSError):
                for port in (self.port, metrics_port):
                    socket.create_connection(("127.0.0.1", port)).close()
                return
            time.sleep(0.02)
        raise RuntimeError("mooncake_master did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
