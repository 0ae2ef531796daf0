"""The package as a user gets it: from a wheel, away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import routelake
from tests.install.requirements import ROOT
from tests.lake.common import SHAPE, put

# The wheel comes first on the path, and the packages named in argv[2] cannot be imported.
COMMAND = """
import sys
sys.path.insert(0, sys.argv[1])
class Absent:
    def find_spec(name, *_):
        if name in sys.argv[2].split():
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent)
import routelake.cli
assert routelake.__file__.startswith(sys.argv[1])
routelake.cli.main(sys.argv[3:])
"""
EXTRAS = "torch triton transformers ray starlette uvicorn httpx plotly huggingface_hub pandas"


@pytest.fixture(scope="module")
def installed(wheel):
    zipfile.ZipFile(wheel).extractall(wheel.parent / "site")
    return wheel.parent / "site"


def run(installed, absent, *arguments):
    command = [sys.executable, "-c", COMMAND, installed, absent, *arguments]
    return subprocess.run(command, cwd=installed.parent, capture_output=True, text=True)


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(installed):
    def files(root):
        return {path.relative_to(root) for path in (root / "routelake").rglob("*.*") if path.suffix != ".pyc"}

    assert files(installed) == files(ROOT) >= {Path("routelake/py.typed")}
    assert "Apache License" in next(installed.glob("*.dist-info/licenses/LICENSE")).read_text()


def test_sql_needs_no_extra(installed, tmp_path):
    put(routelake.Lake(tmp_path).create_run("run", SHAPE), "a")
    ended = run(installed, EXTRAS, "sql", tmp_path, "SELECT count(*) AS n FROM routing", "--format", "csv")
    assert (ended.stdout.split(), ended.stderr) == (["n", "30"], "")


def test_import_and_sql_load_no_torch_where_it_is_installed(tmp_path):
    script = "import sys, routelake.cli\ntry: routelake.cli.main(sys.argv[1:])\nfinally: print('torch' in sys.modules)"
    ended = subprocess.run(
        [sys.executable, "-c", script, "sql", tmp_path, "FROM routing"], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout.split()[-1]) == (0, "False")


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [(["demo"], "transformers"), (["verify", "--ray", "auto"], "ray"), (["dashboard"], "dashboard")],
)
def test_a_missing_extra_is_named_in_one_line(installed, tmp_path, arguments, extra):
    routelake.Lake(tmp_path).create_run("run", SHAPE)
    ended = run(installed, EXTRAS, arguments[0], tmp_path, *arguments[1:])
    assert (ended.returncode, ended.stderr.count("\n"), f"routelake[{extra}]" in ended.stderr) == (1, 1, True), (
        ended.stderr
    )
