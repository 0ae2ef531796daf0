"""A scheduler's side of the control calls. Whatever may wait for the writer's process happens on other threads."""

import threading
import time
from collections import deque
from collections.abc import Callable

from routelake.capture.engines.serving.metrics import METRICS, PREFIX
from routelake.capture.engines.serving.recording import Recording
from routelake.capture.engines.sglang.control import WAKE, Stats
from routelake.capture.engines.sglang.mirror import CacheMirror

_PUBLISH_SECONDS = 1.0

Answer = Callable[[Stats, str | None], None]


class Commands:
    def __init__(self, mirror: CacheMirror) -> None:
        self._mirror = mirror
        self._done: deque[tuple[Answer, Stats, str | None]] = deque()

    def take(self, action: str, value: int | None, answer: Answer) -> None:
        """A later `poll` will call `answer(stats, error)`."""
        mirror = self._mirror
        if action == WAKE:
            return
        if action == "policy_version":
            mirror.set_version(value)
        elif action == "suspend":
            mirror.in_turn(mirror.recorder.suspend)
        elif action == "resume":
            mirror.in_turn(mirror.recorder.resume)
        thread = threading.Thread(target=self._complete, args=(action, answer), name="routelake-control", daemon=True)
        mirror.in_turn(thread.start)

    def poll(self) -> None:
        """Call it from the scheduler's thread, which alone may use its sockets."""
        while self._done:
            answer, stats, error = self._done.popleft()
            answer(stats, error)

    def _complete(self, action: str, answer: Answer) -> None:
        try:
            if action == "flush":
                self._mirror.recorder.flush()
            self._done.append((answer, self._mirror.recording.stats(), None))
        except Exception as error:
            self._done.append((answer, {}, str(error) or repr(error)))


def publish_metrics(recording: Recording, dp_rank: int) -> None:
    """SGLang's /metrics shows what any of its processes puts in prometheus_client's shared folder."""
    from prometheus_client import Counter, Gauge  # it reads that folder's name when it is imported

    counters, gauges = {}, {}
    for name, (kind, text) in METRICS.items():
        if kind == "counter":
            counters[name] = Counter(PREFIX + name, text, ["dp_rank"]).labels(dp_rank)
        else:
            gauges[name] = Gauge(PREFIX + name, text, ["dp_rank"], multiprocess_mode="mostrecent").labels(dp_rank)

    def publish() -> None:
        counted = dict.fromkeys(counters, 0.0)
        while True:
            stats = recording.stats()
            for name, counter in counters.items():
                counter.inc(stats[name] - counted[name])
            for name, gauge in gauges.items():
                gauge.set(stats[name])
            counted = stats
            time.sleep(_PUBLISH_SECONDS)

    threading.Thread(target=publish, name="routelake-metrics", daemon=True).start()
