"""An S3 server on loopback for tests and benchmarks: MinIO where it is on PATH, else moto."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

BUCKET = "routelake-test"
KEY, SECRET = "routelake", "routelake-secret"
MINIO = shutil.which("minio")


def isolate(environ):
    """Hide the user's AWS settings, and point S3 at a closed loopback port until a server is named."""
    for name in [name for name in environ if name.startswith("AWS_")]:
        del environ[name]
    environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def client(endpoint, **config):
    import boto3
    from botocore.config import Config

    return boto3.session.Session(KEY, SECRET, region_name="us-east-1").client(
        "s3", endpoint_url=endpoint, config=Config(**config)
    )


@contextmanager
def serve(folder):
    """Yield the endpoint of a new server that holds the empty BUCKET."""
    if not MINIO and os.environ.get("ROUTELAKE_REQUIRE_MINIO"):
        raise RuntimeError("ROUTELAKE_REQUIRE_MINIO is set, but there is no minio on PATH")
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with open(f"{folder}/log", "wb") as log:
        server = subprocess.Popen(_command(folder, port), env=os.environ | settings, cwd=folder, stdout=log, stderr=log)
    try:
        endpoint = f"http://127.0.0.1:{port}"
        _create_bucket(endpoint, server)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _command(folder, port):
    if weed := os.environ.get("ROUTELAKE_SEAWEEDFS"):
        ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        volumes = ["-volume.max=100", "-master.volumeSizeLimitMB=64"]
        return [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false", *volumes, *ports]
    if MINIO:
        return [MINIO, "server", f"{folder}/data", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs"]
    return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]


def _create_bucket(endpoint, server):
    from botocore.exceptions import BotoCoreError, ClientError

    s3 = client(endpoint, retries={"total_max_attempts": 1})
    deadline = time.monotonic() + 60
    while True:
        try:
            s3.create_bucket(Bucket=BUCKET)
            return
        except (BotoCoreError, ClientError):
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
