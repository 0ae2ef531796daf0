"""The half of the middleware that stores replies. All its work happens in its own threads."""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from routelake.errors import InputError, StorageError
from routelake.ingest.engines.payload import reply_limit
from routelake.ingest.engines.request_body import with_request
from routelake.ingest.http.stream_tap import StreamTap
from routelake.ingest.prepared_append import PreparedAppend, Tags
from routelake.ingest.replies import append_all, earlier_turns, prepare_all, read_choices
from routelake.ingest.reply_body import ReplyBody
from routelake.ingest.wrong_rows.row_checker import checker_of
from routelake.lake.internal import manifest_of
from routelake.lake.run import Run

_DECODERS = 2  # more would only take turns on the GIL, at the event loop's expense
_BRANCHING_DECODERS = 16  # these spend most of their time waiting for the lake


class ReplyStorer:
    def __init__(
        self,
        run: Run,
        wait: bool,
        timeout: float,
        only_last_turn: bool,
        max_bytes: int | None,
        host_cache: bool,
        branch: bool,
        counts: Counter[str],
    ) -> None:
        if branch and run.format_version == 1:
            raise manifest_of(run).version.refuse("branches")
        checker_of(run).host_cache.in_use |= host_cache
        self.max_bytes = max_bytes or reply_limit(run.shape)
        self._run = run
        self._writer = run.writer()
        self._counts = counts
        self._wait = wait
        self._timeout = timeout
        self._only_last_turn = only_last_turn
        self._branch = branch
        self._decoders = ThreadPoolExecutor(_BRANCHING_DECODERS if branch else _DECODERS, "routelake-decode")
        self._flusher = ThreadPoolExecutor(1, "routelake-flush")
        self._lock = threading.Lock()
        self._next_flush: tuple[Future[None], list[str]] | None = None  # not begun yet; and the ids to delete after it

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise InputError(f"the reply is past the limit of {self.max_bytes:,} bytes")

    async def store(self, reply: Sequence[bytes] | StreamTap, request: Sequence[bytes], tags: Tags) -> bytes:
        """The reply with keys in place of its routing. For a stream, which has been passed on, what follows it."""
        try:
            async with asyncio.timeout(self._timeout):
                shortened, appends, earlier = await asyncio.wrap_future(
                    self._decoders.submit(self._append, reply, request, tags)
                )
                if self._wait or earlier:
                    await _shared(self._flush_soon(earlier))
        except TimeoutError as error:
            raise StorageError(f"the lake did not take it within {self._timeout:g} s") from error
        self._counts.update(replies=1, missing_rows=sum(sum(each.missing.values()) for each in appends))
        return shortened

    def close(self) -> None:
        self._decoders.shutdown(wait=False)  # one may be waiting for room in the writer, which closing ends
        self._flusher.shutdown(wait=False)
        self._writer.close()

    def _append(
        self, reply: Sequence[bytes] | StreamTap, request: Sequence[bytes], tags: Tags
    ) -> tuple[bytes, list[PreparedAppend], list[str]]:
        if isinstance(reply, StreamTap):
            body, whole = None, reply.replies()
        else:
            body = ReplyBody(b"".join(reply))
            whole = body.reply
        choices = with_request(read_choices(whole, self._run.shape), _parsed(request))
        appends = prepare_all(self._run, choices, tags)
        earlier = earlier_turns(appends) if self._only_last_turn else []
        appends = append_all(self._writer, appends, self._branch)
        keys = [{"run": self._run.name, "request_id": each.request_id} for each in appends]
        if body:
            return body.replace(zip((choice.payload for choice in choices), keys, strict=True)), appends, earlier
        comment = f": routelake-keys {json.dumps([each.request_id for each in appends])}\n\n"
        return comment.encode() if self._branch else b"", appends, earlier

    def _flush_soon(self, earlier: list[str]) -> Future[None]:
        """All replies that arrive during one commit share the next, and hold no thread while they wait."""
        with self._lock:
            if self._next_flush is None:
                self._next_flush = self._flusher.submit(self._flush), []
            self._next_flush[1].extend(earlier)
            return self._next_flush[0]

    def _flush(self) -> None:
        with self._lock:
            assert self._next_flush
            (_, earlier), self._next_flush = self._next_flush, None
        self._writer.flush()
        if earlier:
            self._run.delete(earlier)


async def _shared(future: Future[None]) -> None:
    """Wait for a future that others wait for too, so that giving up does not cancel it."""
    wrapped = asyncio.wrap_future(future)
    wrapped.add_done_callback(lambda done: done.cancelled() or done.exception())  # no "never retrieved" in the log
    await asyncio.shield(wrapped)


def _parsed(request: Sequence[bytes]) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(asked := json.loads(b"".join(request)), dict):
            return asked
    return None
