"""The process that holds a Mooncake client for `hot_client`. It is run by its path, and imports nothing of ours.

Mooncake's calls have no timeout, its `setup` holds the GIL while it retries, and its threads do not survive a fork. In
a process of its own it can harm neither an engine nor a dataloader.
"""

import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

BUFFER_BYTES = 160 << 20  # what one call may carry passes through it

_CONNECT_SECONDS = 2.0


class Calls:
    def __init__(self, master: str, port: int, protocol: str, device: str, lent_bytes: int) -> None:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        with socket.create_connection((master, port), _CONNECT_SECONDS) as probe:
            ours, theirs = (
                f"[{end[0]}]" if ":" in end[0] else end[0] for end in (probe.getsockname(), probe.getpeername())
            )
        self.store = MooncakeDistributedStore()
        # With P2PHANDSHAKE the clients ask each other for their memory's layout, and need no metadata server.
        status = self.store.setup(ours, "P2PHANDSHAKE", lent_bytes, BUFFER_BYTES, protocol, device, f"{theirs}:{port}")
        if status:
            raise OSError(f"Mooncake's setup for {protocol} failed with code {status}; MC_LOG_LEVEL=INFO shows its log")
        self._placement = ReplicateConfig()
        if lent_bytes:  # so a put is a local copy, and what a killed writer never committed goes with it
            self._placement.preferred_segment = self.store.get_hostname()

    def put(self, objects: dict[str, list[Any]]) -> list[bool]:
        return [self.store.put_parts(key, *parts, config=self._placement) == 0 for key, parts in objects.items()]

    def replace(self, objects: dict[str, bytes]) -> bool:
        return bool(self.store.upsert_batch(list(objects), list(objects.values()), self._placement) == 0)

    def get(self, keys: list[str]) -> list[bytes]:
        return list(self.store.get_batch(keys)) or [b""] * len(keys)

    def has(self, keys: list[str]) -> list[bool]:
        return [status == 1 for status in self.store.batch_is_exist(keys)] or [False] * len(keys)

    def remove(self, keys: list[str]) -> None:
        self.store.batch_remove(keys, True)  # also those that a reader's lease protects

    def remove_matching(self, pattern: str) -> int:
        return int(self.store.remove_by_regex(pattern, True))


def main() -> None:
    stream = socket.socket(fileno=int(sys.argv[1])).makefile("rwb")

    def reply(value: Any) -> None:
        pickle.dump(value, stream, 5)
        stream.flush()

    calls = None
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # our parent has gone
        try:
            calls = Calls(*pickle.load(stream))
        except (ImportError, OSError) as error:
            reply(str(error))
        else:
            reply("")
            while True:
                method, argument = pickle.load(stream)
                reply(getattr(calls, method)(argument))
    if calls:
        signal.alarm(5)  # a master that hangs must not keep us
        calls.store.close()  # the master forgets our memory now, and not once it misses our heartbeat
    os._exit(0)


if __name__ == "__main__":
    main()
