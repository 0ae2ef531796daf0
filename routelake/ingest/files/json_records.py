"""The JSON values in a file, one at a time, with their line numbers.

One reader serves JSON Lines, pretty-printed values one after another, and top-level arrays of any size. It holds
little more than one value, and goes on after a bad one.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from routelake.ingest.engines.choice import STREAMED

_CHUNK = 1 << 20
_LONGEST_TOKEN = 16  # an error this near the end of the buffer may be a literal or an escape that was cut
_CONTENT = re.compile(r"[^ \t\n\x1e\ufeff]")  # a BOM also turns up where files were concatenated
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_OTHER_FORMATS = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PAR1": "Parquet",
}


@dataclass(frozen=True)
class Record:
    line: int
    value: Any = None
    error: str | None = None


def read_records(file: io.BufferedReader, max_bytes: int) -> Iterator[Record]:
    """Gzip and the encoding are told from the content, so a pipe works too."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    reader = _Reader(stream, max_bytes)
    yield from reader.records()
    if reader.damage:
        yield Record(reader.line, error=reader.damage)


class _Reader:
    def __init__(self, stream: io.BufferedIOBase, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._text = ""
        self._at = 0
        self._ended = False
        self._ahead = _CHUNK  # how much to hold before parsing, so that a value is seldom parsed twice
        self._indent: int | None = 0  # the spaces between the line's start and `_at`; None if other text lies there
        self.line = 1
        self.damage: str | None = None  # why the stream ended early

    def records(self) -> Iterator[Record]:
        open_arrays = 0
        while mark := self._next_mark():
            if mark in "[,]":
                open_arrays = max(0, open_arrays + (mark == "[") - (mark == "]"))
                self._advance(self._at + 1)
            elif self._text.startswith("data:", self._at):
                yield Record(self.line, error=STREAMED)
                return
            else:
                record = self._parse() if mark == "{" else self._not_an_object()
                yield record
                if record.error:
                    open_arrays = 0  # the closing bracket may be among what was skipped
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

    def _parse(self) -> Record:
        line, wanted = self.line, min(self._ahead, self._max_bytes)
        while True:
            self._fill(wanted)
            held = len(self._text) - self._at
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if cut and not self._ended:
                    if held < self._max_bytes:
                        wanted = min(2 * held, self._max_bytes)
                        continue
                    cause = self._too_large()
                else:
                    where = line + self._text.count("\n", self._at, error.pos)
                    cause = f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
                    cause += f" in line {where}" * (where != line)
                    if cut or self._text[error.pos] == "\n":
                        cause += "; the record may be cut short"
            except (ValueError, RecursionError) as error:
                cause = f"not valid JSON: {str(error)[:100]}"
            else:
                size = end - self._at
                self._ahead = max(_CHUNK, self._ahead // 2, size + size // 4)
                self._advance(end)
                return Record(line, value) if size <= self._max_bytes else Record(line, error=self._too_large())
            return self._give_up(cause)

    def _too_large(self) -> str:
        return f"the record is past the limit of {self._max_bytes:,} bytes, which --max-bytes sets"

    def _not_an_object(self) -> Record:
        start = self._text[self._at : self._at + 40].split("\n")[0]
        return self._give_up(f"expected a JSON object, not {start!r}")

    def _give_up(self, cause: str) -> Record:
        """Skip the rest of the line, and of a pretty-printed value all up to the next brace at its indentation."""
        line, indent = self.line, self._indent
        pretty = self._text.startswith("{\n", self._at) and indent is not None and indent < _LONGEST_TOKEN * 4
        self._skip_to(re.compile(f"\n(?=[ \t]{{{indent}}}\\{{)" if pretty else "\n"))
        return Record(line, error=cause + "; the rest of its line was skipped" * (indent is None))

    def _skip_to(self, pattern: re.Pattern[str]) -> None:
        while not (found := pattern.search(self._text, self._at)) and not self._ended:
            self._advance(max(self._at, len(self._text) - 5 * _LONGEST_TOKEN))
            self._fill(_CHUNK)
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
        while held < wanted + min(wanted, _CHUNK) and not self._ended:
            parts.append(self._read())
            held += len(parts[-1])
        self._text = "".join(parts)

    def _read(self) -> str:
        try:
            if self._decoder is None:
                data = self._stream.read(8)
                for magic, name in _OTHER_FORMATS.items():
                    if data.startswith(magic):
                        raise ValueError(f"it is a {name} file; JSON and JSON Lines are read, plain or gzipped")
                encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
                # A byte that is not UTF-8 is harmless in a message's text, and is refused later in an id or a label.
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
                self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
            else:
                data = self._stream.read1(_CHUNK)  # unlike read, it hands over all that precedes any damage
            self._ended = not data
            return self._decoder.decode(data, final=self._ended)
        except (OSError, EOFError, zlib.error, ValueError) as error:
            self._ended, self.damage = True, f"the file cannot be read on: {error}"
            return ""


_DECODER = json.JSONDecoder()
