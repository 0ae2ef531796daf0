"""The rows of a text, JSON Lines or CSV file, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from routelake.errors import InputError
from routelake.rollouts.rows import Row, column_name, either, is_chat

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows; a spreadsheet may have a title above its header
_FENCED = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_SPACE = re.compile(r"[\s\ufeff]*")


def text_rows(data: bytes, suffix: str, columns: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """The suffix tells the format. Without a known one, the content does."""
    text = _decode(data, encoding)
    if fenced := _FENCED.fullmatch(text.strip()):  # pasted from a chat
        text = fenced[1]
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return _json_rows(text)
    if suffix in (".csv", ".tsv") or (suffix != ".txt" and _find_header(text, columns)):
        return _csv_rows(text, columns)
    lines = enumerate(text.split("\n"), 1)
    return (Row(f"line {number}", [(columns[0], line)]) for number, line in lines if line.strip())


def _decode(data: bytes, encoding: str | None) -> str:
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook or an archive; save the prompts as text, JSON Lines, CSV or Parquet")
    marked = json.detect_encoding(data)  # its other answers are guesses, which hold only for JSON
    encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    hint = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {encoding}; {hint}") from None
    except LookupError:
        raise InputError(f"there is no encoding {encoding!r}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line} holds a NUL, so this is not {encoding} text; {hint}")
    return re.sub("\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def _json_rows(text: str) -> Iterator[Row]:
    """Values one after another, however they are laid out. An array at the top counts as its items."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line} is not JSON: {error}") from None
        if is_chat(value):
            value = {"messages": value} if value else []
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items, 1):
            where = f"item {number} of the array at line {line}" if isinstance(value, list) else f"line {line}"
            yield Row(where, item.items() if isinstance(item, dict) else [("prompt", item)])
        line += text.count("\n", start, position)


def _find_header(text: str, columns: Sequence[str]) -> tuple[str, int] | None:
    """The delimiter, and the line of the first row that names a prompt column."""
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        splits: dict[str, list[str]] = {
            delimiter: next(_reader([line[:100_000]], delimiter), []) for delimiter in _DELIMITERS
        }
        if fits := [delimiter for delimiter, cells in splits.items() if set(map(column_name, cells)) & set(columns)]:
            return max(fits, key=lambda delimiter: len(splits[delimiter])), number
    return None


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _csv_rows(text: str, columns: Sequence[str]) -> Iterator[Row]:
    found = _find_header(text, columns)
    if found is None:
        raise InputError(f"no header names a column {either(columns)}; add one, or name yours with --prompt-column")
    delimiter, skipped = found
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = _reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter, strict=True)
    line = skipped + 1
    try:
        header = [column_name(cell) for cell in next(rows)]
        line = skipped + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"line {line} has {len(row)} cells, the header {len(header)}; quote text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in row) and [column_name(cell) for cell in row] != header:
                cells = zip(header, row + [""] * len(header), strict=False)
                yield Row(f"line {line}", [(name, cell) for name, cell in cells if name])
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row at line {line} is not valid CSV ({error}); check its quotes") from None
