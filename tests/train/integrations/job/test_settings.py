import pickle
from pathlib import Path

import pytest

from routelake import InputError
from routelake.capture.engines.serving.options import Options
from routelake.train.integrations.job.settings import Settings
from tests.train.samples import SHAPE


def test_a_lake_alone_replays_and_stops_at_missing_routing():
    settings = pickle.loads(pickle.dumps(Settings.read(Path("lake"), default_run="job")))
    assert (settings.lake, settings.run, settings.replays, settings.missing) == ("lake", "job", True, "stop")


def test_measuring_stops_nothing_unless_told_to():
    assert Settings.read({"lake": "l", "run": "r", "mode": "measure"}).missing == "native"
    assert Settings.read({"lake": "l", "run": "r", "mode": "measure", "missing": "stop"}).missing == "stop"


def test_the_plugins_take_the_engine_option():
    given = {"lake": "l", "run": "r", "rollup_labels": ["domain"], "engine": {"batch_age": 1}}
    options = Options.read(Settings.read(given).engine_option())
    assert options == Options(lake="l", run="r", rollup_labels=("domain",), only_tagged=True, batch_age=1)


def test_the_engines_options_hold_in_a_run_that_the_trainer_opens_first(tmp_path):
    assert Settings(lake=tmp_path, run="usual").open_run(SHAPE).share_prefixes
    assert not Settings(lake=tmp_path, run="r", engine={"share_prefixes": False}).open_run(SHAPE).share_prefixes
    with pytest.raises(InputError, match="nowhere"):
        Settings(lake=tmp_path, run="r", engine={"hot_tier": "nowhere"}).open_run(SHAPE)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"lake": None}, "name no lake"),
        ({"run": None}, "name no run"),
        ({"mode": "on"}, "mode must be 'replay' or 'measure'"),
        ({"missing": "filler"}, "missing must be 'stop' or 'native'"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("inf")}, "timeout must be finite"),
        ({"keep_step": 3}, "no setting 'keep_step'"),
        ({"keep_steps": 0}, "keep_steps must be at least 1"),
        ({"keep_for": "soon"}, "keep_for"),
        ({"keep_bytes": "lots"}, "keep_bytes"),
        ({"keep_steps": 3, "upkeep": False}, "needs upkeep"),
        ({"engine": {"run": "other"}}, "'run' of its own"),
        ({"engine": {"branch": True}}, "'branch' of its own"),
    ],
)
def test_a_bad_setting_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        Settings.read({"lake": "l", "run": "r"} | given)
