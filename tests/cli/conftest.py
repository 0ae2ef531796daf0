from dataclasses import dataclass

import pytest

from routelake.cli import main


@dataclass
class Ended:
    status: int
    out: str
    err: str


@pytest.fixture
def routelake_cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Ended(exit.value.code or 0, *capsys.readouterr())

    return run
