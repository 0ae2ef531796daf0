"""The `routelake` command. Each command imports what is heavy only when it runs."""

import importlib.metadata
import io
import os
import re
import sys
from typing import Annotated

import typer

from routelake.cli.output.terminal import note
from routelake.errors import RouteLakeError

# In the order of the help.
COMMANDS = [
    "demo",
    "record",
    "audit",
    "sql",
    "runs",
    "stats",
    "dashboard",
    "ingest",
    "proxy",
    "export",
    "placement",
    "coactivation",
    "compare",
    "check",
    "upkeep",
    "verify",
    "compact",
    "delete",
    "gc",
    "rewind",
    "upgrade",
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"routelake {importlib.metadata.version('routelake')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A data lake for Mixture-of-Experts routing."""


def main(arguments: list[str] | None = None) -> None:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        command = getattr(importlib.import_module(f"{__name__}.commands.{name}"), name)
        first_sentence = re.split(r"(?<=\.)\s", command.__doc__ or "")[0]  # left alone, the list cuts it short
        app.command(name, short_help=first_sentence)(command)
    app.callback()(_options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ids may be in a script that the terminal lacks
    try:
        app(arguments, prog_name="routelake")
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except RouteLakeError as error:
        note(f"routelake: {error}")
        sys.exit(1)
