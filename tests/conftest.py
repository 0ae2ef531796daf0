"""Settings that keep every test on this machine, and the stores that tests write to."""

import os
import shutil
import uuid
from typing import NamedTuple

import pytest

from tests import s3_server

s3_server.isolate(os.environ)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports triton


@pytest.fixture(autouse=True)
def spool_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUTELAKE_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server.serve(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3_url(s3_endpoint, monkeypatch):
    """A new, empty lake on the loopback S3 server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3", "memory"])
def lake_url(request, tmp_path):
    """A new, empty lake on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return str(tmp_path / "lake") if request.param == "folder" else f"memory://{uuid.uuid4().hex}"


class Ended(NamedTuple):
    status: int
    out: str | bytes  # bytes if it is Parquet
    err: str


@pytest.fixture
def routelake_cli(capsysbinary):
    """Runs a command in this process."""
    from routelake.cli import main

    def run(*arguments):
        capsysbinary.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsysbinary.readouterr()
        return Ended(ended.value.code or 0, out if out.startswith(b"PAR1") else out.decode(), err.decode())

    return run
