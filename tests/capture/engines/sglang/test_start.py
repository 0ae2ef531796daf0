import importlib.metadata
import subprocess
import sys

import pytest

from routelake import InputError, RouteLakeError
from routelake.capture.engines.sglang import start
from routelake.plugins.sglang import VARIABLES, register
from tests.capture.engines.sglang import live
from tests.s3_server import free_port

ON = {"ROUTELAKE_LAKE": "lake", "ROUTELAKE_RUN": "r"}


@pytest.fixture
def environ(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda **variables: [monkeypatch.setenv(*each) for each in variables.items()]


def test_without_the_option_nothing_is_imported(environ):
    program = """
import sys
from routelake.plugins.sglang import register
before = set(sys.modules)
register()
assert set(sys.modules) == before and not before & {"numpy", "torch", "pyarrow", "routelake.capture"}
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_plain_variables_win_over_the_json(environ):
    environ(ROUTELAKE_RUN="b", ROUTELAKE_OPTIONS='{"lake": "l", "run": "a", "batch_age": 2}')
    options = start.read_options()
    assert (options.lake, options.run, options.batch_age) == ("l", "b", 2)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"ROUTELAKE_LAKE": "lake"}, "set ROUTELAKE_RUN"),
        (ON | {"ROUTELAKE_OPTIONS": "{lake: 1}"}, "not valid JSON"),
        (ON | {"ROUTELAKE_OPTIONS": "[]"}, "must be a JSON object"),
        (ON | {"ROUTELAKE_OPTIONS": '{"lak": 1}'}, "has no 'lak'"),
        (ON, "SGLang 1.1.0 is not supported"),
    ],
)
def test_a_bad_option_or_release_gets_past_sglangs_except_clause(environ, monkeypatch, variables, cause):
    environ(**variables)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.1.0")
    with pytest.raises(SystemExit, match=f"^routelake: .*{cause}") as ended:
        register()
    assert not isinstance(ended.value, Exception)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"pp_size": 2}, "--pp-size 2"),
        ({"enable_lmcache": True}, "--enable-lmcache:"),
        ({"SGLANG_RUST_SERVER": True}, "SGLANG_RUST_SERVER"),
        ({"speculative_algorithm": "UNO"}, "--speculative-algorithm UNO"),
    ],
)
def test_a_setting_that_cannot_be_recorded_is_named(setting, named):
    usual = {"pp_size": 1, "tp_size": 8, "speculative_algorithm": "EAGLE"}
    start.check_settings(usual.get)
    with pytest.raises(InputError, match=named):
        start.check_settings((usual | setting).get)


def test_a_prefill_server_cannot_choose_branches():
    start.check_settings({"disaggregation_mode": "prefill"}.get)
    start.check_settings({"disaggregation_mode": "decode"}.get, branch=True)
    with pytest.raises(InputError, match="prefill server"):
        start.check_settings({"disaggregation_mode": "prefill"}.get, branch=True)


def test_a_refusal_can_be_caught_and_otherwise_is_the_exit_message():
    with pytest.raises(RouteLakeError) as refused, start.refusing():
        raise InputError("no")
    assert isinstance(refused.value, SystemExit) and refused.value.code == "routelake: no"


@live.LIVE[0]
@live.LIVE[1]
def test_a_lake_that_cannot_be_opened_stops_a_real_server_with_one_line(tmp_path):
    live.save_model(tmp_path / "model")
    (tmp_path / "lake").write_text("a file")
    command = live.command(tmp_path / "model", free_port())
    ended = subprocess.run(command, env=live.environment(tmp_path), capture_output=True, text=True, timeout=600)
    last = ended.stderr.splitlines()[-1]
    assert ended.returncode == 1 and "Traceback" not in ended.stderr, ended.stderr
    assert last.startswith("routelake: ") and str(tmp_path / "lake") in last
