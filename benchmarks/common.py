"""What the lake's benchmarks share: the real trace, a MinIO on loopback, and the results' CSV files."""

import csv
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np

import routelake
from tests import s3_server

HERE = Path(__file__).parent
GRANITE = routelake.ModelShape(num_layers=24, num_experts=32, top_k=8)


def trace():
    """The 64 real rollouts of data/granite-trace.npz, each as keywords for `Writer.append`."""
    data = dict(np.load(HERE / "data" / "granite-trace.npz"))
    experts = np.split(data["experts"], np.cumsum(data["rows"])[:-1])
    token_ids = np.split(data["token_ids"], np.cumsum(data["rows"] + 1)[:-1])
    return [
        {
            "token_ids": token_ids[n],
            "experts": experts[n],
            "prompt_tokens": int(data["prompt_tokens"][n]),
            "group": f"prompt-{data['group'][n]}",
            "labels": {"domain": str(data["domain"][n])},
        }
        for n in range(len(experts))
    ]


@contextmanager
def minio():
    """Start MinIO, point the AWS settings at it, and yield the URL of its empty bucket."""
    if not s3_server.MINIO:
        raise SystemExit("This benchmark needs minio on PATH: micromamba install -c conda-forge minio-server")
    s3_server.isolate(os.environ)
    with tempfile.TemporaryDirectory() as folder, s3_server.serve(folder) as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield f"s3://{s3_server.BUCKET}"


@contextmanager
def delayed():
    """Inside `minio()`: S3 clients that are made in this block reach it through the delaying proxy."""
    direct = os.environ["AWS_ENDPOINT_URL"]
    command = [sys.executable, HERE / "delaying_proxy.py", direct.rpartition(":")[2]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(proxy.stdout.readline())}"
        try:
            yield
        finally:
            os.environ["AWS_ENDPOINT_URL"] = direct
            proxy.kill()


LINKS = {"loopback": nullcontext, "delayed": delayed}


def spread(ratios):
    """A row's columns for the ratios of its rounds."""
    return {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}


def save(name, rows):
    """Print the rows, and write them to results/NAME.csv with the machine and the versions."""
    versions = " ".join(f"{package}={version(package)}" for package in ("numpy", "pyarrow", "duckdb", "boto3"))
    context = {"machine": f"{os.cpu_count()} cores {platform.machine()}", "versions": versions}
    rows = [{key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()} for row in rows]
    for row in rows:
        print(", ".join(f"{key}={value}" for key, value in row.items()))
    with open(HERE / "results" / f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [*{key: None for row in rows for key in row}, *context], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | context for row in rows)
