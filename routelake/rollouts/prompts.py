"""Prompts and their labels, from a file or a folder of shards."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from routelake import validation
from routelake.errors import InputError
from routelake.rollouts.parquet_rows import parquet_rows, shards
from routelake.rollouts.rows import Row, column_name, either, is_chat
from routelake.rollouts.text_rows import text_rows

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "text", "input")
MAX_ROLLUP_VALUES = 32


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, Any]]  # text, or a chat's messages
    labels: Mapping[str, str] = field(default_factory=dict)


def read_prompts(
    path: Path, column: str | None = None, encoding: str | None = None, limit: int | None = None
) -> list[Prompt]:
    columns = PROMPT_COLUMNS if column is None else (column_name(column),)
    files = shards(path) if path.is_dir() else [path]
    prompts = list(islice((prompt for file in files for prompt in _read_file(file, columns, encoding)), limit))
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts


def labels_with_few_values(prompts: Sequence[Prompt]) -> list[str]:
    """The labels worth rolling up. One that differs on every prompt is an id, unless there are only a handful."""
    values = defaultdict(list)
    for prompt in prompts:
        for name, value in prompt.labels.items():
            values[name].append(value)
    return sorted(
        name for name, seen in values.items() if len(set(seen)) <= min(MAX_ROLLUP_VALUES, max(len(seen) - 1, 4))
    )


def _read_file(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[Prompt]:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            is_parquet = suffix == ".parquet" or file.peek().startswith(b"PAR1")
            for row in parquet_rows(file, columns) if is_parquet else text_rows(file.read(), suffix, columns, encoding):
                yield _prompt(row, columns)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _prompt(row: Row, columns: Sequence[str]) -> Prompt:
    where, cells = row
    values: dict[str, Any] = {}
    for header, value in cells:
        if column_name(header) in values:
            raise InputError(f"{where}: two columns are named {column_name(header)!r}")
        values[column_name(header)] = value.strip() if isinstance(value, str) else value
    column = next((name for name in columns if name in values), None)
    if column is None:
        raise InputError(f"{where}: none of {list(values)} is {either(columns)}; name yours with --prompt-column")
    content = values.pop(column)
    if content in ("", None, []):
        raise InputError(f"{where}: {column!r} is empty")
    if not isinstance(content, str) and not is_chat(content):
        raise InputError(f"{where}: {column!r} must be text, or a list of messages that each have a role and content")
    validation.text(f"{where}: {column!r}", json.dumps(content, ensure_ascii=False))
    labels = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if name and value not in ("", None)
    }
    return Prompt(content, dict(validation.labels(labels)))
