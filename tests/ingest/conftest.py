import pytest

import routelake
from tests.ingest.samples import GRANITE, SMALL, TINY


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
def tiny(lake):
    return lake.create_run("tiny", TINY)


@pytest.fixture
def cli(routelake_cli, tmp_path):
    """Runs a command on the `lake` fixture's folder."""
    return lambda command, *arguments: routelake_cli(command, tmp_path / "lake", *arguments)
