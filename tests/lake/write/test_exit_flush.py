import signal

import pytest

from routelake import InputError, Lake, ModelShape


@pytest.fixture
def run(tmp_path):
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield Lake(tmp_path).create_run("run", ModelShape(2, 4, 2))
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(
    ("choice", "setting", "installed"),
    [(None, "", True), (False, "", False), (None, "0", False), (None, "False", False), (True, "0", True)],
)
def test_a_program_or_its_environment_can_decline_the_sigterm_handler(run, monkeypatch, choice, setting, installed):
    monkeypatch.setenv("ROUTELAKE_HANDLE_SIGTERM", setting)
    with run.writer(handle_sigterm=choice):
        assert (signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL) == installed


def test_a_setting_that_is_neither_yes_nor_no_is_refused(run, monkeypatch):
    monkeypatch.setenv("ROUTELAKE_HANDLE_SIGTERM", "maybe")
    with pytest.raises(InputError, match="ROUTELAKE_HANDLE_SIGTERM must be 0 or 1"):
        run.writer()
