"""The public interface as plain data. At a release: python -m tests.released.interface > tests/released/VERSION.json"""

import dataclasses
import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import typer

import routelake
import routelake.cli
from routelake.dashboard.app import Options, create_app

PACKAGES = [
    "routelake",
    "routelake.capture",
    "routelake.train",
    "routelake.ingest",
    "routelake.cluster",
    "routelake.trl",
]
PROTOCOLS = {"__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__"}
# Users are handed these, and never construct them.
MADE_BY_US = {
    "Run",
    "Writer",
    "Plan",
    "Upkeep",
    "Replay",
    "GenerateRecording",
    "ContinuousRecording",
    "Measurement",
    "Control",
}


def parameters(function):
    """Each as `KIND name` or `KIND name=default`."""
    return [
        f"{each.kind.name.lower()} {each.name}" + ("" if each.default is each.empty else f"={_shown(each.default)}")
        for each in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    return re.sub(r" at 0x\w+", "", repr(default))


def python():
    """`calls` has each callable's parameters, and `classes` each class's attributes and public bases."""
    calls, classes = {}, {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                calls[path] = parameters(value)
                continue
            ours = [base for base in value.__mro__ if base.__module__.startswith("routelake")]
            members = {key: member for base in reversed(ours) for key, member in vars(base).items()}
            members = {key: member for key, member in members.items() if key[0] != "_" or key in PROTOCOLS}
            if name in MADE_BY_US:
                del members["__init__"]
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            bases = [f"is {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception)]
            classes[path] = sorted({*members, *(field for field in fields if field[0] != "_"), *bases})
            calls |= {f"{path}.{key}": parameters(each) for key, each in members.items() if inspect.isfunction(each)}
    return {"calls": calls, "classes": classes}


def commands():
    """Each command's arguments in order, and its flags with their defaults and choices."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
        routelake.cli.main([])
    arguments, flags = {}, {}
    for name, command in typer.main.get_command(started.call_args.args[0]).commands.items():
        arguments[name], flags[name] = [], []
        for each in command.params:
            default = "" if each.required else f"={_shown(getattr(each.default, 'value', each.default))}"
            if each.param_type_name == "argument":
                arguments[name].append(f"positional_only {each.name}{default}")
            else:
                flags[name] += [f"{flag}{default}" for flag in [*each.opts, *each.secondary_opts]]
                usage, _ = each.get_help_record(typer.Context(command))
                choices = re.findall(r"(?<=[<\[])[\w-]+(?=\|)|(?<=\|)[\w-]+", usage)
                flags[name] += [f"{each.opts[0]} takes {choice}" for choice in choices]
    return {"arguments": arguments, "flags": flags}


def sql_and_routes():
    with tempfile.TemporaryDirectory() as folder:
        lake = routelake.Lake(folder)
        lake.create_run("run", routelake.ModelShape(2, 4, 2))
        with routelake.connect(lake) as connection:
            public = "WHERE schema_name = 'main' AND NOT internal"
            names = connection.sql(f"SELECT view_name FROM duckdb_views() {public} ORDER BY ALL").fetchall()
            views = {
                name: [f"{column} {kind}" for column, kind, *_ in connection.sql(f"DESCRIBE {name}").fetchall()]
                for (name,) in names
            }
            macros = (
                f"SELECT function_name, parameters FROM duckdb_functions() {public} AND function_type LIKE '%macro'"
            )
            macros = dict(connection.sql(f"{macros} ORDER BY ALL").fetchall())
        routes = create_app(lake, Options()).routes
    charts = sorted(path.stem for path in Path(routelake.__file__).parent.glob("dashboard/sql/*.sql"))
    methods = {route.path: sorted(getattr(route, "methods", None) or ()) for route in routes}
    return {"views": views, "macros": macros, "routes": methods | {f"/api/charts/{name}": [] for name in charts}}


def describe():
    return python() | commands() | sql_and_routes()


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
