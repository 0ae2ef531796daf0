import pytest

import routelake
from tests.lake.common import SHAPE


@pytest.fixture
def lake(tmp_path):
    return routelake.Lake(tmp_path / "lake")


@pytest.fixture
def run(lake):
    return lake.create_run("run", SHAPE)
