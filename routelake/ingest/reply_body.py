"""A reply's bytes, with the routing lifted out and keys put in its place.

The base64 never passes through a JSON parser, and every other byte of the reply stays as the engine wrote it.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import Any

from routelake.errors import InputError
from routelake.ingest.engines.choice import FIELD

PAYLOAD_START = re.compile(rb'"%s"\s*:\s*"' % FIELD.encode())
_LOGPROBS_AT_A_TIME = 512  # about a millisecond's parsing


class ReplyBody:
    """`reply` is the parsed JSON, in which each payload is a view of the bytes, and a token's logprob stands alone."""

    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        self._spans = list(_find_payloads(data))
        self._payloads: dict[int, tuple[Any, tuple[int, int]]] = {}  # by the payload's id(), which it keeps alive
        self._num_logprobs = 0
        outline = self._spliced((span, b'"%d"' % number) for number, span in enumerate(self._spans))
        try:
            self.reply = json.loads(outline.decode("utf-8-sig", "surrogateescape"), object_hook=self._restore)
        except (ValueError, LookupError, RecursionError) as error:
            raise InputError(f"the reply is not valid JSON: {error}") from error

    def replace(self, values: Iterable[tuple[Any, Any]]) -> bytes:
        """The bytes with each of these payloads replaced by a JSON value."""
        spans = {self._payloads[id(payload)][1]: value for payload, value in values if id(payload) in self._payloads}
        return self._spliced((span, json.dumps(spans[span], separators=(",", ":")).encode()) for span in sorted(spans))

    def _restore(self, owner: dict[str, Any]) -> dict[str, Any]:
        if "top_logprobs" in owner and "logprob" in owner:
            self._num_logprobs += 1
            if self._num_logprobs % _LOGPROBS_AT_A_TIME == 0:
                time.sleep(0)  # an event loop may be waiting for the GIL
            # Kept, thousands of entries' lists would set off a full garbage collection, which stops every thread.
            return {"logprob": owner["logprob"]}
        if isinstance(number := owner.get(FIELD), str):
            first, end = span = self._spans[int(number)]
            escaped = self._data.find(b"\\", first, end) >= 0  # some encoders write / as \/
            payload = json.loads(self._data[first:end]) if escaped else memoryview(self._data)[first + 1 : end - 1]
            self._payloads[id(payload)] = payload, span
            owner[FIELD] = payload
        return owner

    def _spliced(self, replacements: Iterable[tuple[tuple[int, int], bytes]]) -> bytes:
        parts, position = [], 0
        for (first, end), replacement in replacements:
            parts += [self._data[position:first], replacement]
            position = end
        return b"".join([*parts, self._data[position:]])


def _find_payloads(data: bytes | mmap) -> Iterator[tuple[int, int]]:
    """Where the field's text values lie, quotes included. In a message's text, a quote follows a backslash."""
    position = 0
    while found := PAYLOAD_START.search(data, position):
        position = found.end()
        if data[found.start() - 1 : found.start()] != b"\\":
            position = data.find(b'"', position) + 1 or len(data)
            yield found.end() - 1, position
