from types import SimpleNamespace

import pytest

import routelake
from routelake.cli import main
from tests.ingest.samples import GRANITE, SMALL


@pytest.fixture
def lake(tmp_path):
    return routelake.Lake(tmp_path / "lake")


@pytest.fixture
def run(lake):
    return lake.create_run("r", SMALL)


@pytest.fixture
def granite(lake):
    return lake.create_run("granite", GRANITE)


@pytest.fixture
def cli(capsys, tmp_path):
    """Runs a command on the `lake` fixture's folder."""

    def call(command, *arguments):
        with pytest.raises(SystemExit) as stopped:
            main([command, str(tmp_path / "lake"), *map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return call
