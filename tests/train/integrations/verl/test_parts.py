"""Against single parts of the real verl, Megatron and SkyRL. parts.py has the checks."""

import pytest

from tests.train.integrations.verl import launch

pytestmark = launch.LIVE


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    launch.save_tiny_moe(folder / "model")
    status, log = launch.run(
        "parts", ["names", "option", "evaluation", "refusals", "queue", "megatron", "skyrl"], folder
    )
    assert status == 0, log[-5000:]
    return lambda name: (folder / f"{name}.0").read_text()


def test_verl_still_has_every_name_that_we_use(check):
    assert check("names") == "passed", check("names")


def test_one_option_makes_the_run_and_sets_megatrons_mode(check):
    assert check("option") == "passed", check("option")


def test_only_a_job_that_trains_rewinds_its_run(check):
    assert check("evaluation") == "passed", check("evaluation")


def test_a_configuration_that_cannot_be_replayed_is_refused_by_name(check):
    assert check("refusals") == "passed", check("refusals")


def test_a_trajectory_from_a_job_without_routelake_counts_as_missing(check):
    assert check("queue") == "passed", check("queue")


def test_verls_megatron_routers_take_the_lakes_routing_and_route_gaps_themselves(check):
    assert check("megatron") == "passed", check("megatron")


def test_skyrl_makes_the_same_tensors_of_an_engines_routing(check):
    assert check("skyrl") == "passed", check("skyrl")
