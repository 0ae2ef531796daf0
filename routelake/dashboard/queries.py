"""The charts' queries: the files of sql/, fitted to a page's filters.

In a file, {filters} stands for the macros' named filters, and {period} for the step or a stretch of time. A line that
begins with AND is left out when its $parameter is not given.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from routelake.errors import InputError, NotFoundError

_TEXTS = {"run", "other", "request", "search", "phase", "label", "value", "by", "group"}
_NUMBERS = {"first_step", "last_step", "step_a", "step_b", "layer", "expert", "ranks", "start", "stop"}
_NUMBERS |= {"min_missing", "gap_step"}
_FILTERS = {
    "first_step": "first_step := $first_step",
    "last_step": "last_step := $last_step",
    "phase": "phase := $phase",
    "value": "labels := map([$label], [$value])",
}
_PERIODS = {"step": "step", "minute": "date_trunc('minute', captured_at)", "hour": "date_trunc('hour', captured_at)"}
_PARAMETER = re.compile(r"\$(\w+)")


@dataclass(frozen=True)
class Query:
    sql: str
    values: tuple[tuple[str, str | int], ...]

    @property
    def runs(self) -> list[str]:
        return [str(value) for name, value in self.values if name in ("run", "other")]

    @property
    def shown(self) -> str:
        """With the values spelled out, for people to copy. The dashboard itself binds them."""
        values = dict(self.values)
        return _PARAMETER.sub(lambda match: _literal(values[match[1]]), self.sql)


def build(name: str, arguments: Mapping[str, str]) -> Query:
    if name not in _templates():
        raise NotFoundError(f"there is no chart {name!r}")
    values = {key: _value(key, text) for key, text in arguments.items()}
    if (by := arguments.get("by", "step")) not in _PERIODS:
        raise InputError(f"by must be step, minute or hour, not {by!r}")
    values["by"] = by
    filters = "".join(f", {text}" for key, text in _FILTERS.items() if key in values)
    lines = _templates()[name].replace("{filters}", filters).replace("{period}", _PERIODS[by]).splitlines()
    sql = "\n".join(
        line for line in lines if not line.lstrip().startswith("AND ") or set(_PARAMETER.findall(line)) <= set(values)
    )
    for step in {"step_a", "step_b"} - set(values):  # a whole run
        sql = re.sub(rf", \w+ := \${step}", "", sql)
    used = sorted(set(_PARAMETER.findall(sql)))
    if absent := [key for key in used if key not in values]:
        raise InputError(f"the chart {name} needs a value for {absent[0]}")
    return Query(sql, tuple((key, values[key]) for key in used))


@cache
def _templates() -> dict[str, str]:
    folder = files(__package__).joinpath("sql")
    return {file.name.removesuffix(".sql"): file.read_text("utf-8") for file in folder.iterdir()}


def _value(name: str, text: str) -> str | int:
    if name in _TEXTS:
        return text
    if name not in _NUMBERS:
        raise InputError(f"charts have no parameter {name!r}")
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InputError(f"{name} must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _literal(value: str | int) -> str:
    return str(value) if isinstance(value, int) else "'" + value.replace("'", "''") + "'"
