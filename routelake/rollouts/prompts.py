"""Reading prompts from text, JSON Lines or CSV, as people save them."""

import codecs
import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from routelake import validation
from routelake.errors import InputError

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "text", "input")
MAX_ROLLUP_VALUES = 32

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows; a spreadsheet may have a title above its header
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_FENCED = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_SPACE = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, Any]]  # text, or a chat's messages
    labels: Mapping[str, str] = field(default_factory=dict)


def read_prompts(path: Path, column: str | None = None, encoding: str | None = None) -> list[Prompt]:
    """The suffix tells the format. Without a known one, the content does."""
    try:
        text = _decode(path.read_bytes(), encoding)
        if fenced := _FENCED.fullmatch(text.strip()):  # pasted from a chat
            text = fenced[1]
        columns = PROMPT_COLUMNS if column is None else (_name(column),)
        suffix = path.suffix.lower()
        if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and re.match(r'\s*(\[\s*)?\{\s*"', text)):
            prompts = [_prompt(record, columns, where) for where, record in _json_records(text)]
        elif suffix in (".csv", ".tsv") or (suffix != ".txt" and _find_header(text, columns)):
            prompts = [_prompt(record, columns, where) for where, record in _csv_records(text, columns)]
        else:
            prompts = [Prompt(line.strip()) for line in text.split("\n") if line.strip()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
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


def _decode(data: bytes, encoding: str | None) -> str:
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook, an archive or Parquet; save the prompts as text, JSON Lines or CSV")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), encoding or "utf-8")
    hint = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {encoding}; {hint}") from None
    except LookupError:
        raise InputError(f"there is no encoding {encoding!r}") from None
    if "\0" in text:
        raise InputError(f"this is not {encoding} text; {hint}")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _name(header: str) -> str:
    return header.strip().lower()


def _prompt(record: Iterable[tuple[str, Any]], columns: Sequence[str], where: str) -> Prompt:
    values: dict[str, Any] = {}
    for header, value in record:
        if _name(header) in values:
            raise InputError(f"{where}: two columns are named {_name(header)!r}")
        values[_name(header)] = value.strip() if isinstance(value, str) else value
    column = next((name for name in columns if name in values), None)
    if column is None:
        raise InputError(f"{where}: none of {list(values)} is {_either(columns)}; name yours with --prompt-column")
    content = values.pop(column)
    if content in ("", None, []):
        raise InputError(f"{where}: {column!r} is empty")
    if not isinstance(content, str) and not _is_chat(content):
        raise InputError(f"{where}: {column!r} must be text, or a list of messages that each have a role and content")
    validation.text(f"{where}: {column!r}", json.dumps(content, ensure_ascii=False))
    labels = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if name and value not in ("", None)
    }
    return Prompt(content, dict(validation.labels(labels)))


def _is_chat(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in content)


def _either(columns: Sequence[str]) -> str:
    return " or ".join(map(repr, columns))


def _json_records(text: str) -> Iterator[tuple[str, Iterable[tuple[str, Any]]]]:
    """Values one after another, however they are laid out. An array at the top counts as its items."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line} is not JSON: {error}") from None
        if _is_chat(value):
            value = {"messages": value} if value else []
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items, 1):
            where = f"item {number} of the array at line {line}" if isinstance(value, list) else f"line {line}"
            yield where, item.items() if isinstance(item, dict) else [("prompt", item)]
        line += text.count("\n", start, position)


def _find_header(text: str, columns: Sequence[str]) -> tuple[str, int] | None:
    """The delimiter, and the line of the first row that names a prompt column."""
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        splits: dict[str, list[str]] = {
            delimiter: next(_reader([line[:100_000]], delimiter), []) for delimiter in _DELIMITERS
        }
        if fits := [delimiter for delimiter, cells in splits.items() if set(map(_name, cells)) & set(columns)]:
            return max(fits, key=lambda delimiter: len(splits[delimiter])), number
    return None


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _csv_records(text: str, columns: Sequence[str]) -> Iterator[tuple[str, Iterable[tuple[str, Any]]]]:
    found = _find_header(text, columns)
    if found is None:
        raise InputError(f"no header names a column {_either(columns)}; add one, or name yours with --prompt-column")
    delimiter, skipped = found
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = _reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter, strict=True)
    line = skipped + 1
    try:
        header = [_name(cell) for cell in next(rows)]
        line = skipped + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"line {line} has {len(row)} cells, the header {len(header)}; quote text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in row) and [_name(cell) for cell in row] != header:
                cells = zip(header, row + [""] * len(header), strict=False)
                yield f"line {line}", [(name, cell) for name, cell in cells if name]
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row at line {line} is not valid CSV ({error}); check its quotes") from None
