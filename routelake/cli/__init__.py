"""The `routelake` command. Each command imports what is heavy only when it runs."""

import importlib
import io
import os
import sys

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


def main(arguments: list[str] | None = None) -> None:
    app = typer.Typer(
        help="A data lake for Mixture-of-Experts routing.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"{__name__}.commands.{name}"), name))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ids may be in a script that the terminal lacks
    try:
        app(arguments, prog_name="routelake")
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except RouteLakeError as error:
        note(f"routelake: {error}")
        sys.exit(1)
