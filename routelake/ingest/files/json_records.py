"""The JSON values in a file, one at a time, with their line numbers.

One reader serves JSON Lines, pretty-printed values one after another, top-level arrays of any size, and server-sent
events. It holds little more than one value, and goes on after a bad one.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from routelake.errors import InputError
from routelake.ingest.engines.streams import DONE, SSE_FIELD
from routelake.ingest.files.large_record import LargeRecord, too_large
from routelake.ingest.files.text_chunks import CHUNK, DAMAGE, text_chunks

_LARGE = 16 << 20  # characters; a record that goes on past them is a `LargeRecord`
_LONGEST_TOKEN = 16  # an error this near the end of the buffer may be a literal or an escape that was cut
_CONTENT = re.compile(r"[^ \t\n\x1e\ufeff]")  # a BOM also turns up where files were concatenated
_LINE_END = re.compile("\n")


@dataclass(frozen=True)
class Record:
    line: int
    value: Any = None
    error: str | None = None
    is_event: bool = False


def read_records(file: io.BufferedReader, max_bytes: int) -> Iterator[Record]:
    reader = _Reader(text_chunks(file), max_bytes)
    yield from reader.records()
    if reader.damage:
        yield Record(reader.line, error=reader.damage)


class _Reader:
    def __init__(self, chunks: Iterator[str], max_bytes: int) -> None:
        self._chunks = chunks
        self._max_bytes = max_bytes
        self._text = ""
        self._at = 0
        self._ended = False
        self._ahead = CHUNK  # how much to hold before parsing, so that a value is seldom parsed twice
        self._indent: int | None = 0  # the spaces between the line's start and `_at`; None if other text lies there
        self.line = 1
        self.damage: str | None = None  # why the stream ended early

    def records(self) -> Iterator[Record]:
        open_arrays = 0
        while mark := self._next_mark():
            if mark in "[,]":
                open_arrays = max(0, open_arrays + (mark == "[") - (mark == "]"))
                self._advance(self._at + 1)
            elif self._indent == 0 and (field := SSE_FIELD.match(self._text, self._at)):
                self._advance(field.end())
                if field[0] == "data:":
                    yield self._event()
                self._skip_to(_LINE_END)
            else:
                record = self._parse() if mark == "{" else self._not_an_object()
                if record.error:
                    open_arrays = 0  # the closing bracket may be among what was skipped
                yield record
                del record
        if open_arrays and not self.damage:
            yield Record(self.line, error="the file ends inside an array, so it is cut short")

    def _next_mark(self) -> str:
        """Move to the next character that is not white space, and return it."""
        while True:
            self._fill(_LONGEST_TOKEN)
            found = _CONTENT.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found or self._ended:
                return found[0] if found else ""

    def _event(self) -> Record:
        mark = self._next_mark()
        self._fill(_LONGEST_TOKEN)
        if self._text.startswith(DONE, self._at):
            return Record(self.line, DONE, is_event=True)
        return replace(self._parse(), is_event=True) if mark == "{" else self._not_an_object()

    def _parse(self) -> Record:
        most = min(_LARGE, self._max_bytes)
        line, wanted = self.line, min(self._ahead, most)
        while True:
            self._fill(wanted)
            held = len(self._text) - self._at
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if cut and not self._ended:
                    if held >= most:
                        return self._parse_large()
                    wanted = min(2 * held, most)
                    continue
                where = line + self._text.count("\n", self._at, error.pos)
                cause = f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
                cause += f" in line {where}" * (where != line)
                if cut or self._text[error.pos] == "\n":
                    cause += "; the record may be cut short"
            except (ValueError, RecursionError) as error:
                cause = f"not valid JSON: {str(error)[:100]}"
            else:
                size = end - self._at
                self._ahead = max(CHUNK, self._ahead // 2, size + size // 4)
                self._advance(end)
                return (
                    Record(line, value) if size <= self._max_bytes else Record(line, error=too_large(self._max_bytes))
                )
            return self._give_up(cause)

    def _parse_large(self) -> Record:
        line = self.line
        with LargeRecord(self._max_bytes, self._text.startswith("{\n", self._at)) as record:
            self._advance(record.take(self._text, self._at))
            while not (record.is_over or self._ended):
                self._fill(2)
                self._advance(record.take(self._text, self._at))
            if not record.is_over:
                self._advance(len(self._text))
            try:
                return Record(line, record.value())
            except (InputError, OSError, MemoryError) as error:
                return Record(line, error=str(error) or "there is not enough memory for this record")

    def _not_an_object(self) -> Record:
        start = self._text[self._at : self._at + 40].split("\n")[0]
        return self._give_up(f"expected a JSON object, not {start!r}")

    def _give_up(self, cause: str) -> Record:
        """Skip the rest of the line, and of a pretty-printed value all up to the next brace at its indentation."""
        line, indent = self.line, self._indent
        pretty = self._text.startswith("{\n", self._at) and indent is not None and indent < _LONGEST_TOKEN * 4
        self._skip_to(re.compile(f"\n(?=[ \t]{{{indent}}}\\{{)") if pretty else _LINE_END)
        return Record(line, error=cause + "; the rest of its line was skipped" * (indent is None))

    def _skip_to(self, pattern: re.Pattern[str]) -> None:
        while not (found := pattern.search(self._text, self._at)) and not self._ended:
            self._advance(max(self._at, len(self._text) - 5 * _LONGEST_TOKEN))
            self._fill(CHUNK)
        self._advance(found.start() if found else len(self._text))

    def _advance(self, to: int) -> None:
        text, since = self._text, self._at
        if (first := text.find("\n", since, to)) >= 0:  # many times faster than counting, where there is none
            self.line += text.count("\n", first, to)
            since, self._indent = text.rfind("\n", first, to) + 1, 0
        if self._indent is not None:
            self._indent = None if _CONTENT.search(text, since, to) else self._indent + to - since
        self._at = to

    def _fill(self, wanted: int) -> None:
        """Hold `wanted` characters from `_at` on, or all that is left."""
        held = len(self._text) - self._at
        if held >= wanted or self._ended:
            return
        parts, self._text, self._at = [self._text[self._at :]], "", 0
        while held < wanted + min(wanted, CHUNK) and not self._ended:
            parts.append(self._read())
            held += len(parts[-1])
        self._text = "".join(parts)

    def _read(self) -> str:
        try:
            return next(self._chunks)
        except StopIteration:
            self._ended = True
        except DAMAGE as error:
            self._ended, self.damage = True, f"the file cannot be read on: {error}"
        return ""


_DECODER = json.JSONDecoder()
