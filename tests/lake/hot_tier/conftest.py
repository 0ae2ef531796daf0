import pytest

import routelake
from tests import mooncake_server

# Outside a namespace, test_isolated.py runs these inside one.
INSIDE = ["test_answers.py", "test_failures.py", "test_in_vllm.py"]
collect_ignore = ["test_isolated.py"] if mooncake_server.IS_ISOLATED else INSIDE


@pytest.fixture(scope="session")
def master():
    with mooncake_server.Master() as master:
        yield master


@pytest.fixture
def lake(master, tmp_path):
    return routelake.Lake(tmp_path / "lake", hot_tier=master.url)


@pytest.fixture
def cold(run, lake):
    """The same run, for a process that knows of no tier."""
    return routelake.Lake(lake.url).run("run")


@pytest.fixture
def writer(run):
    """It commits only when it is told to."""
    with run.writer(batch_age=3600) as writer:
        yield writer
