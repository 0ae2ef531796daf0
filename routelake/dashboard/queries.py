"""The charts' queries: the files of sql/, fitted to a page's filters.

In a file, {filters} stands for the macros' named filters, {period} for the step or a stretch of time, {candidates} for
candidates.sql, and {order} for what the requests are sorted by. A line that begins with AND or JOIN is left out when a
$parameter of it is not given.
"""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from routelake.errors import InputError, NotFoundError

Value = str | int | float

_FILTERS = {
    "first_step": "first_step := $first_step",
    "last_step": "last_step := $last_step",
    "since": "since := $since",
    "until": "until := $until",
    "phase": "phase := $phase",
    "value": "labels := map([$label], [$value])",
}
_PERIODS = {"step": "step", "minute": "date_trunc('minute', captured_at)", "hour": "date_trunc('hour', captured_at)"}
_SORTED_BY = ["request_id", "step", "captured_at", "group_id", "episode", "reward", "segments"]
_SORTED_BY += ["tokens", "missing_tokens", "expert_tokens"]
_DEFAULTS = {"by": "step", "limit": "200", "offset": "0", "stride": "1"}
_MAX_PAGE = 1000
_PARAMETER = re.compile(r"\$(\w+)")
_TIMES_OF_SIDES = ("since_a", "until_a", "since_b", "until_b")
_OPTIONAL_ARGUMENTS = ("step_a", "step_b", *_TIMES_OF_SIDES, "only_layer")  # of a macro, which then takes all
_OF_SEGMENTS = {"expert", "gap_step", "source"}  # the filters of requests that take more than a row for each
MAX_CANDIDATES = 50_000


@dataclass(frozen=True)
class Query:
    sql: str
    values: tuple[tuple[str, Value], ...]
    among: "Query | None" = None  # a quick one for the ids of all requests that it reads, or of over MAX_CANDIDATES

    @property
    def runs(self) -> list[str]:
        return [str(value) for name, value in self.values if name in ("run", "other")]

    @property
    def request(self) -> str | None:
        """The one request that it reads, if it reads no other."""
        return next((str(value) for name, value in self.values if name == "request"), None)

    @property
    def shown(self) -> str:
        """With the values spelled out, for people to copy. The dashboard itself binds them."""
        values = dict(self.values)
        return _PARAMETER.sub(lambda match: _literal(values[match[1]]), self.sql)


def build(name: str, arguments: Mapping[str, str]) -> Query:
    if name not in _templates():
        raise NotFoundError(f"there is no chart {name!r}")
    values = parse(_DEFAULTS | dict(arguments))
    query = _fit(name, _templates()[name], values)
    if name == "requests" and _OF_SEGMENTS & dict(query.values).keys():
        ids = f"SELECT request_id FROM (\n{{candidates}}\n) LIMIT {MAX_CANDIDATES + 1}"
        return replace(query, among=_fit(name, ids, values))
    return query


def _fit(name: str, sql: str, values: Mapping[str, Any]) -> Query:
    filters = "".join(f", {text}" for key, text in _FILTERS.items() if key in values)
    is_costly = "expert" in values or "all_conflicts" in values or values.get("status") == "conflict"
    sql = sql.replace("{candidates}", textwrap.indent(_templates()["candidates"], 8 * " ").strip())
    sql = sql.replace("{filters}", filters).replace("{period}", _PERIODS[values["by"]])
    sql = sql.replace("{materialized}", "MATERIALIZED" if is_costly else "NOT MATERIALIZED")  # it is read twice
    sql = sql if "token_id" in values else sql.replace("$token_id", "NULL")  # any token
    sql = "\n".join(
        line
        for line in sql.replace("{order}", _order(values)).splitlines()
        if not line.lstrip().startswith(("AND ", "JOIN ")) or set(_PARAMETER.findall(line)) <= set(values)
    )
    for key in set(_OPTIONAL_ARGUMENTS) - set(values):
        sql = re.sub(rf", \w+ := \${key}", "", sql)
    used = sorted(set(_PARAMETER.findall(sql)))
    if absent := [key for key in used if key not in values]:
        raise InputError(f"the chart {name} needs a value for {absent[0]}")
    return Query(sql, tuple((key, values[key]) for key in used))


def parse(arguments: Mapping[str, str]) -> dict[str, Any]:
    if unknown := [name for name in arguments if name not in _PARSERS]:
        raise InputError(f"charts have no parameter {unknown[0]!r}")
    return {name: _PARSERS[name](name, text) for name, text in arguments.items()}


def _order(values: Mapping[str, Any]) -> str:
    """The id settles ties, so that no request is on two pages."""
    if "sort" not in values:
        return "step DESC, captured_at DESC, request_id"
    column = values["sort"].removeprefix("-")
    if column == "expert_tokens" and not {"layer", "expert"} <= set(values):
        raise InputError("to sort by the use of an expert, choose a layer and an expert")
    return f"{column}{' DESC' if values['sort'].startswith('-') else ''}, request_id"


@cache
def _templates() -> dict[str, str]:
    folder = files(__package__).joinpath("sql")
    return {file.name.removesuffix(".sql"): file.read_text("utf-8") for file in folder.iterdir()}


def _whole(name: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InputError(f"{name} must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _page_size(name: str, text: str) -> int:
    if not 1 <= (size := _whole(name, text)) <= _MAX_PAGE:
        raise InputError(f"{name} must be from 1 to {_MAX_PAGE:,}, not {size:,}")
    return size


def _real(name: str, text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InputError(f"{name} must be a number, not {text!r}")


def _time(name: str, text: str) -> str:
    try:
        return datetime.fromisoformat(text).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise InputError(f"{name} must be a time such as 2026-03-01T14:00Z, not {text!r}") from None


def _one_of(*allowed: str, prefix: str = "") -> Callable[[str, str], str]:
    def check(name: str, text: str) -> str:
        if text.removeprefix(prefix) not in allowed:
            raise InputError(f"{name} must be {', '.join(allowed[:-1])} or {allowed[-1]}, not {text!r}")
        return text

    return check


def _literal(value: Value) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


_PARSERS: dict[str, Callable[[str, str], Value]] = {
    **dict.fromkeys(("run", "other", "request", "relative", "search", "phase", "metric"), lambda name, text: text),
    **dict.fromkeys(("label", "value", "group", "group_id", "episode", "source"), lambda name, text: text),
    **dict.fromkeys(("first_step", "last_step", "step_a", "step_b", "gap_step", "stride"), _whole),
    **dict.fromkeys(("layer", "only_layer", "expert", "ranks", "slots", "start", "stop", "offset"), _whole),
    **dict.fromkeys(("min_missing", "token_id", "min_tokens", "max_tokens"), _whole),
    **dict.fromkeys(("min_reward", "max_reward"), _real),
    **dict.fromkeys(("since", "until", *_TIMES_OF_SIDES), _time),
    "limit": _page_size,
    "by": _one_of(*_PERIODS),
    "sort": _one_of(*_SORTED_BY, prefix="-"),
    "status": _one_of("complete", "open", "conflict"),
    "all_conflicts": lambda name, text: True,
}
