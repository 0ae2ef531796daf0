"""What the plugins share, without an engine."""

import logging

import pytest

import routelake
from routelake.capture import control
from routelake.capture.engines.serving.guard import Guard
from routelake.capture.engines.serving.metrics import total
from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.serving.tags import Tags, version_number
from routelake.engine_log import log_through
from routelake.errors import InputError

SHAPE = routelake.ModelShape(2, 8, 2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("s3://bucket", "must be a JSON object"),
        ({"lake": "x"}, "has no 'run'"),
        ({"lake": "x", "run": 7}, "run must be text"),
        ({"lake": "x", "run": "r", "runs": "r"}, "has no 'runs'; it takes lake, run"),
        ({"lake": "x", "run": "r", "only_tagged": "no"}, "only_tagged must be"),
        ({"lake": "x", "run": "r", "staging_bytes": 0}, "staging_bytes must be at least 1"),
    ],
)
def test_a_bad_option_names_its_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        Options.read(given)


def test_a_run_is_created_once_and_then_takes_only_its_own_shape(tmp_path):
    options = Options.read({"lake": str(tmp_path), "run": "r", "rollup_labels": ["domain"]})
    assert options.open_run(SHAPE, "step-1").rollup_labels == ("domain",)
    assert options.open_run(SHAPE, "step-2").model == "step-1"
    with pytest.raises(InputError, match="another shape"):
        options.open_run(routelake.ModelShape(3, 8, 2), "other")


def test_tags_name_a_request_and_become_plain_values():
    tags = Tags.read({"request_id": "a", "group": 7, "labels": {"level": 3}, "step": None})
    assert (tags.key("engine"), tags.key("engine", 0), Tags().key("engine", 2)) == ("a", "a#0", "engine#2")
    unset = dict.fromkeys(["step", "parent", "episode", "attempt"])
    assert tags.request_fields() == unset | {"group": "7", "labels": {"level": "3"}, "final": True, "start": 0}


def test_an_episode_named_after_its_request_follows_each_sample():
    episodes = [Tags(request_id="a", episode=episode).named("engine", 1).episode for episode in ("a", "b", None)]
    assert episodes == ["a#1", "b", None]


def test_tags_that_need_format_version_2_are_refused_for_an_older_run():
    Tags(step=3, attempt=0).check_for(1)
    with pytest.raises(InputError, match="routelake upgrade"):
        Tags(episode="e").check_for(1)


@pytest.mark.parametrize("given", [{"request_id": ""}, {"start": -1}, {"final": "no"}, {"labels": []}, {"step": "3"}])
def test_bad_tags_are_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        Tags.read(given)


def test_only_a_weight_version_that_is_a_number_is_a_policy_version():
    assert [version_number(each) for each in ("12", 3, "default", "-1", "²")] == [12, 3, None, None, None]


def test_a_guard_counts_every_error_logs_each_kind_once_and_recovers(caplog):
    recoveries = []
    guard = Guard(lambda: recoveries.append(1))
    for _ in range(3):
        with guard("dividing"):
            raise ZeroDivisionError
    assert (guard.num_errors, len(recoveries), caplog.text.count("failed while dividing")) == (3, 3, 1)


def test_warnings_reach_an_engines_log_though_the_root_is_muted(monkeypatch):
    engine, records = logging.Logger("engine", logging.INFO), []
    engine.addHandler(handler := logging.Handler())
    monkeypatch.setattr(handler, "emit", records.append)
    monkeypatch.setattr(logging.getLogger("routelake"), "parent", logging.Logger("muted", logging.ERROR))
    log_through(engine)
    logging.getLogger("routelake.capture").warning("rows are missing")
    assert [record.getMessage() for record in records] == ["rows are missing"]


def test_figures_add_up_but_for_the_delay():
    figures = total([{"requests": 2, "commit_delay_seconds": 0.5}, {"requests": 3, "commit_delay_seconds": 0.2}, {}])
    assert (figures["requests"], figures["commit_delay_seconds"], figures["errors"]) == (5, 0.5, 0)


def test_control_takes_only_an_engine():
    with pytest.raises(InputError, match="not a dict"):
        control({})
