"""A copy of a stream that is passing through, joined into replies as it comes."""

from typing import Any

from routelake.errors import InputError
from routelake.ingest.engines.streams import NO_ROUTING, StreamJoiner
from routelake.ingest.reply_body import PAYLOAD_START

_BATCH_BYTES = 1 << 20  # most streams are shorter, and are parsed once, at their end


class StreamTap:
    """`add` is quick enough for an event loop; `parse` and `replies` are for a thread."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._chunks: list[bytes] = []
        self._joiner = StreamJoiner()
        self._replies: list[Any] | None = None

    def add(self, chunk: bytes) -> bool:
        """Whether it is time to `parse`."""
        self._chunks.append(chunk)
        self.held_bytes += len(chunk)
        return self.held_bytes > _BATCH_BYTES and b"\n" in chunk

    def parse(self) -> None:
        *lines, rest = b"".join(self._chunks).split(b"\n")
        self._chunks, self.held_bytes, self._replies = [rest], len(rest), self._replies or []
        for line in lines:
            self._replies += self._joiner.add_line(line.decode(errors="surrogateescape"))

    def replies(self) -> list[Any]:
        self._chunks = [b"".join([*self._chunks, b"\n"])]
        if self._replies is None and not PAYLOAD_START.search(self._chunks[0]) and b'"abort"' not in self._chunks[0]:
            raise InputError(NO_ROUTING)  # as all of vLLM's chat streams, which are not worth parsing
        self.parse()
        return [*(self._replies or ()), *self._joiner.end()]
