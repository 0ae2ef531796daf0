"""A row of a prompts file, whatever its format."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Row(NamedTuple):
    where: str  # for messages, as "line 3"
    cells: Iterable[tuple[str, Any]]  # each column's header and value


def column_name(header: str) -> str:
    return header.strip().lower()


def is_chat(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in content)


def either(columns: Sequence[str]) -> str:
    return " or ".join(map(repr, columns))
