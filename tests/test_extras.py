"""A missing package leads to the one extra that brings all that was asked for."""

import subprocess
import sys

import pytest

import routelake

AUDIT = "from routelake.cli import main; main(['audit', '.', '--run', 'run', '--model', 'model'])"


@pytest.mark.parametrize(
    ("code", "extra"), [("import routelake.train", "torch"), ("import routelake.trl", "trl"), (AUDIT, "transformers")]
)
def test_without_torch_the_named_extra_is_enough(tmp_path, code, extra):
    routelake.Lake(tmp_path).create_run("run", routelake.ModelShape(1, 4, 1))
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {code}"]
    last = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last.endswith(f"torch is not installed: install routelake with its '{extra}' extra, as routelake[{extra}]")
