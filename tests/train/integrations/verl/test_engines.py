"""Replay in verl's real FSDP engine, in two processes. engines.py has the checks."""

import pytest

from tests.train.integrations.verl import launch
from tests.train.integrations.verl.setups import SETUPS

pytestmark = launch.LIVE


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    launch.save_tiny_moe(folder / "model")
    _, log = launch.run("engines", SETUPS, folder)
    return folder, log


@pytest.mark.parametrize("setup", SETUPS)
def test_the_experts_get_the_lakes_ids_and_the_routers_own_where_it_has_none(finished, setup):
    folder, log = finished
    verdicts = [path.read_text() for path in sorted(folder.glob(f"{setup}.*"))]
    assert verdicts == ["passed"] * 2, "\n".join(verdicts) or log[-5000:]
