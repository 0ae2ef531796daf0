import io
import sys
import tomllib
from pathlib import Path

from routelake.cli import COMMANDS


def test_the_list_of_commands_cuts_no_summary_short(routelake_cli):
    listed = " ".join(routelake_cli("--help").out.split("Commands:")[1].split())
    assert "..." not in listed
    assert [summary.split()[0] for summary in listed.split(". ")] == COMMANDS


def test_the_version_is_the_projects(routelake_cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ended = routelake_cli("--version")
    assert (ended.status, ended.out) == (0, f"routelake {project['version']}\n")


def test_a_query_without_a_lake_is_shown_where_the_lake_goes(routelake_cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    ended = routelake_cli("sql", "FROM requests")
    assert (ended.status, 'routelake sql my-lake "FROM runs"' in ended.err) == (1, True)
