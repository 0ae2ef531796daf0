"""The first examples that a user meets run as they are written, and all that the docs name exists.

The other pages' examples are run by the tests of the part that they describe.
"""

import fnmatch
import importlib.util
import pkgutil
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.cli.tiny_folder import save_tiny_model
from tests.released.interface import commands

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_first_example(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


def test_the_readmes_example_records_replays_and_queries(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("ibm-granite/granite-3.1-1b-a400m-instruct")  # a folder of that name comes before the download
    run_first_example("README.md")
    names = run_first_example("README.md")  # a reader may well run it again
    assert names["run"].request_ids() == ["river"]
    assert names["model"].model.layers[0].mlp.gate.weight.grad.any()
    assert "max_vio" in capsys.readouterr().out


def test_the_api_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_first_example("docs/api.md")["routing"].annotations == {"reward": 1.0}


def test_the_record_pages_example_runs(tmp_path, monkeypatch, routelake_cli):
    monkeypatch.chdir(tmp_path)
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/record.md").read_text(), re.DOTALL)[1]
    prepare, record, sql = re.sub(r"ibm-granite/\S+", "model", script).replace("\\\n", "").split("\nroutelake ")
    save_tiny_model("model")
    subprocess.run(prepare, shell=True, check=True)
    assert "Recorded 4 requests" in routelake_cli(*shlex.split(record)).out
    assert re.search("math|prose", routelake_cli(*shlex.split(sql)).out)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"]({page.relative_to(ROOT)}" not in readme] == ["README.md"]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def code_in(page):
    """Each line of a code block, with its continuations, and each span of code in the text."""
    blocks = re.findall(r"```\w*\n(.*?)```|`([^`]+)`", page.read_text(), re.DOTALL)
    return [line for block, span in blocks for line in block.replace("\\\n", " ").splitlines() or [span]]


@each_page
def test_every_source_file_and_folder_that_is_named_exists(page):
    folders = "routelake", "tests", "benchmarks", "examples", "docs", ".ci"
    paths = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*")]
    homes = "|".join(map(re.escape, [*folders, *(path.name for path in (ROOT / "routelake").iterdir())]))
    # A path with "=" is a key in a lake, and a word in capitals is for the reader to fill in.
    path = re.compile(rf"(?<![\w/.-])(?:(?:{homes})/[a-z\d_./*-]*+(?![=A-Z])|^[\w/]+\.(?:py|sql|js)$)")
    named = {name.rstrip("/") for code in code_in(page) for name in path.findall(code)}
    metrics = {f"routelake/{name}" for name in re.findall(r"`(\w+)`", (ROOT / "docs/jobs.md").read_text())}
    assert {name for name in named if not fnmatch.filter(paths, f"*/{name}")} <= {*folders, *metrics, "routelake/spool"}


@each_page
def test_every_module_and_python_name_that_is_named_exists(page):
    for code in code_in(page):
        for name in re.findall(r"(?<![\w/.+-])routelake(?:\.\w+)+", code):
            pkgutil.resolve_name(name)
        for module, names in re.findall(r"^from (routelake\S*) import ([\w, ]+)", code):
            for name in names.split(","):
                pkgutil.resolve_name(f"{module}.{name.split()[0]}")
        for module in re.findall(r"python -m (benchmarks\.\w+)", code):
            assert importlib.util.find_spec(module), module


@pytest.fixture(scope="module")
def flags():
    return {name: {re.split("[= ]", flag)[0] for flag in each} for name, each in commands()["flags"].items()}


@each_page
def test_every_command_flag_and_make_target_that_is_named_exists(page, flags):
    makefile = (ROOT / "Makefile").read_text()
    for code in code_in(page):
        if found := re.match(r"routelake ([a-z]+)([^|#\"]*)", code):
            assert set(re.findall(r"(?<= )--[\w-]+", found[2])) <= {"--help", *flags[found[1]]}, code
        if found := re.match(r"make ([a-z-]+)", code):
            assert f"\n{found[1]}:" in makefile, code
