"""The shell that `routelake sql` opens without a query."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from routelake.cli.output.query_results import Format, answer, open_lake
from routelake.cli.output.terminal import note, print_table
from routelake.errors import InputError, RouteLakeError
from routelake.query import reference

_HISTORY_LINES = 2000
_HELP = """End a query with ; and press Tab to complete a name. DESCRIBE VIEW_NAME; lists a view's columns.
.views            list the views
.macros           list the macros and their parameters
.format FORMAT    write results as table, csv or json
.refresh          see the commits made since the shell opened; tables that you made are dropped
.quit             leave, as Ctrl-D does"""
# What may hold a semicolon that ends nothing. An unclosed one runs to the end of the text.
_QUOTED = re.compile(r"""'[^']*'?|"[^"]*"?|\$\$.*?(?:\$\$|\Z)|/\*.*?(?:\*/|\Z)|--[^\n]*""", re.DOTALL)


class Shell:
    def __init__(self, lake: str, output_format: Format, attempt: int | None = None, abandoned: bool = False) -> None:
        self._format = output_format
        self._open = partial(open_lake, lake, attempt, abandoned)
        self._connection = self._open()

    def run(self) -> None:
        note("End a query with ; or type .help")
        with _line_editing([*reference.views(self._connection), *reference.macros(self._connection)]):
            while True:
                try:
                    self._do(_read())
                except EOFError:
                    return
                except KeyboardInterrupt:
                    self._connection.interrupt()  # else DuckDB's other threads go on with the query
                    note("")
                except RouteLakeError as error:
                    note(str(error))

    def _do(self, text: str) -> None:
        if not text.startswith("."):
            answer(self._connection, text, self._format, each=True)
            return
        match text.rstrip(";").split():
            case [".quit" | ".exit"]:
                raise EOFError
            case [".help"]:
                print(_HELP)
            case [".views" | ".tables"]:
                print(*reference.views(self._connection), sep="\n")
            case [".macros"]:
                macros = reference.macros(self._connection).items()
                print_table(["macro", "parameters"], [(name, ", ".join(parameters)) for name, parameters in macros])
            case [".format", "table" | "csv" | "json" as name]:
                self._format = Format(name)
            case [".refresh"]:
                stale, self._connection = self._connection, self._open()
                stale.close()
            case _:
                raise InputError(f"{text} is not a command: see .help")


def _read() -> str:
    """A dot command, or lines up to one that ends a statement."""
    text = input("routelake> ").strip()
    while text and not text.startswith("."):
        bare = _QUOTED.sub(lambda match: "" if match[0].startswith("--") else "x", text).rstrip()
        if not bare or bare.endswith(";"):
            break
        text += "\n" + input("       ... ")
    return text


@contextmanager
def _line_editing(names: list[str]) -> Iterator[None]:
    """Completion of `names`, and a history that outlives the shell."""
    try:
        import readline
    except ImportError:  # Windows, whose console keeps a history of its own
        yield
        return
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "routelake" / "sql_history"
    readline.set_completer(lambda text, index: [*(name for name in names if name.startswith(text)), None][index])
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(path)
    try:
        yield
    finally:
        with suppress(OSError):  # a read-only home costs only the history
            path.parent.mkdir(parents=True, exist_ok=True)
            readline.write_history_file(path)
