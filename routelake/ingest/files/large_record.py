"""A JSON object too large to parse on speculation.

It waits in a temporary file while its end is looked for. So one that is past the limit takes no memory, and the base64
of one that is not is decoded from there, and is never a Python string.
"""

import mmap
import re
import tempfile
from typing import Any, Self

from routelake.errors import InputError
from routelake.ingest.reply_body import ReplyBody

_NO_BRACES = re.compile(r'(?:[^"{}\n]+|"[^"\\\n]{0,256}"|\n(?=[^{])){0,1024}')
_ESCAPED_TEXT = re.compile(r'(?:\\.[^"\\\n]*){0,1024}')


def too_large(max_bytes: int) -> str:
    return f"the record is past the limit of {max_bytes:,} bytes, which --max-bytes sets"


class LargeRecord:
    def __init__(self, max_bytes: int, is_pretty: bool) -> None:
        self.is_over = False
        self._max_bytes = max_bytes
        self._is_pretty = is_pretty  # else a brace at the start of a line begins the next record
        self._size = self._depth = 0
        self._in_text = False
        self._failure: str | None = None

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(buffering=0)
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def take(self, text: str, first: int) -> int:
        """Take the record's next part, and return where that ends. The last character may be left for next time."""
        end = self._scan(text, first)
        self._size += end - first
        if self._size > self._max_bytes:
            self._failure = too_large(self._max_bytes)
        try:
            data = memoryview(b"" if self._failure else text[first:end].encode(errors="surrogateescape"))
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._failure = f"a record this large needs room in {tempfile.gettempdir()}: {error.strerror}"
        return end

    def value(self) -> Any:
        if self._failure or self._depth:
            raise InputError(self._failure or "not valid JSON: the record may be cut short")
        return ReplyBody(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)).reply

    def _scan(self, text: str, at: int) -> int:
        while not self.is_over and at < len(text):
            if self._in_text:  # `find` passes over base64 many times as fast as a pattern does
                end = len(text)
                for mark in '"\\\n':
                    end = found if (found := text.find(mark, at, end)) >= 0 else end
                at = _end_of(_ESCAPED_TEXT, text, end)
            elif self._depth:
                at = _end_of(_NO_BRACES, text, at)
            mark, after = text[at : at + 1], text[at + 1 : at + 2]
            if mark in ("", "\\", "\n") and not after:
                break
            if mark == "\n" and (self._in_text or (after == "{" and not self._is_pretty)):
                self.is_over = True  # it was cut short
            elif not (self._in_text and mark == "\\" and after != "\n"):
                at += 1
                self._in_text ^= mark == '"'
                self._depth += (mark == "{") - (mark == "}")
                self.is_over = not self._depth
        return at


def _end_of(pattern: re.Pattern[str], text: str, first: int) -> int:
    found = pattern.match(text, first)
    return found.end() if found else first
