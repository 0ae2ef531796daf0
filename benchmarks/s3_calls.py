"""Counting the HTTP requests that this process sends to S3, pages and retries among them."""

import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import routelake

AREAS = ("tokens", "commits", "checkpoints", "expert_load", "runs", "bookkeeping")


@dataclass
class Call:
    kind: str  # get, put, list or delete
    area: str  # of the lake; "" for a listing
    begun: float
    ended: float = 0.0
    size: int = 0  # of a get


@contextmanager
def recorded(url, delay=0):
    """Yields the list of calls. All lakes of a process share one client, so it has those of every lake."""
    events, calls = routelake.Lake(url)._store._client.meta.events, []

    def before(request, event_name, **_):
        kind = next((kind for kind in ("list", "put", "delete") if f".{kind}" in event_name.lower()), "get")
        area = next((name for name in urlsplit(request.url).path.split("/") if name in AREAS), "")
        calls.append(call := Call(kind, area, time.perf_counter()))
        request.context["call"] = call
        time.sleep(delay)

    def after(context, parsed, **_):
        context["call"].ended, context["call"].size = time.perf_counter(), parsed.get("ContentLength", 0)

    events.register("request-created.s3", before)
    events.register("after-call.s3", after)
    try:
        yield calls
    finally:
        events.unregister("request-created.s3", before)
        events.unregister("after-call.s3", after)


def by_kind(calls):
    return Counter(call.kind for call in calls)


def round_trips(calls):
    """The longest chain of calls in which each began after the one before had ended."""
    count, reached = 0, 0.0
    for call in sorted(calls, key=lambda call: call.ended):
        if call.begun >= reached:
            count, reached = count + 1, call.ended
    return count
