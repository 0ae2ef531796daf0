"""Tries, on a real store, each thing that a lake relies on."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from routelake.errors import StorageError
from routelake.lake.store.base import MissingObjectError, Store
from routelake.lake.threads import parallel_map

_RACES, _RACERS = 4, 8
_MAX_SKEW = 900.0  # seconds, as S3 allows a signature; gc's default grace period is four times this


@dataclass(frozen=True)
class Finding:
    need: str
    problem: str | None = None


def check_store(store: Store) -> Iterator[Finding]:
    """It works in a new folder under the lake, and removes that."""
    trial = _Trial(store, f"routelake-check-{uuid.uuid4().hex}/")
    needs = {
        "reads of a byte range": trial.ranges,
        "a missing object is reported as missing": trial.missing,
        "a conditional put does not overwrite": trial.conditional_put,
        "of racing conditional puts, one wins": trial.races,
        "keys are kept as they are given": trial.odd_keys,
        "listings are complete and up to date": trial.listings,
        "sizes and times of objects, for gc": trial.sizes_and_times,
        "deletes, for gc": trial.deletes,
    }
    try:
        yield (first := _tried("an object reads back as it was written", trial.round_trip))
        if first.problem is None:
            yield from (_tried(need, attempt) for need, attempt in needs.items())
    finally:
        cleaned = _tried("the check's own files are removed", trial.clean_up)
    if first.problem is None:
        yield cleaned


def _tried(need: str, attempt: Callable[[], str | None]) -> Finding:
    try:
        return Finding(need, attempt())
    except StorageError as error:
        return Finding(need, str(error))


class _Trial:
    """Each method returns what is wrong, if anything."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._key, self._data = f"{folder}object", os.urandom(2**20)
        self._written: list[str] = []

    def round_trip(self) -> str | None:
        for data in (b"", self._data):
            self._put(key := self._key if data else f"{self._folder}empty", data)
            if (found := self._store.get(key)) != data:
                return f"{len(data):,} bytes were written, and {len(found):,} others came back"
        return None

    def ranges(self) -> str | None:
        size = len(self._data)
        for start, stop in ((0, 1), (1000, 70_000), (size - 8, size), (size - 8, size + 8)):
            if self._store.get(self._key, (start, stop)) != self._data[start:stop]:
                return f"bytes {start:,} to {stop:,} of {size:,} came back wrong"
        return None

    def missing(self) -> str | None:
        with suppress(MissingObjectError):
            self._store.get(f"{self._folder}absent")
            return "a key that was never written can be read"
        return None

    def conditional_put(self) -> str | None:
        if not self._store.working_condition(self._folder):
            return "the store ignores or refuses If-None-Match, so one process could overwrite another's commit"
        key = f"{self._folder}once"
        self._written.append(key)
        created = [self._store.put_if_absent(key, data) for data in (b"first", b"second")]
        return None if created == [True, False] and self._store.get(key) == b"first" else "the second put replaced it"

    def races(self) -> str | None:
        if not self._store.working_condition(self._folder):
            return "there is no conditional put"
        clients, start = [self._store.another_client() for _ in range(_RACERS)], threading.Barrier(_RACERS)
        keys = [f"{self._folder}race-{number}" for number in range(_RACES)]
        self._written += keys

        def race(racer: int) -> list[bool]:
            won = []
            for key in keys:
                start.wait()
                won.append(False)
                with suppress(StorageError):  # a loser may be told to slow down
                    won[-1] = clients[racer].put_if_absent(key, bytes([racer]) * 4096)
            return won

        for key, won in zip(keys, zip(*parallel_map(race, range(_RACERS)), strict=True), strict=True):
            if sum(won) > 1:
                return f"{sum(won)} of {_RACERS} puts to one key succeeded"
            if any(won) and self._store.get(key) != bytes([won.index(True)]) * 4096:
                return "the object is not the winner's"
        return None

    def odd_keys(self) -> str | None:
        folder = f"{self._folder}keys/"
        keys = sorted(f"{folder}run={name}/object" for name in ("a%2Fb%20%C3%A9", "a~b", "x" * 200))
        for key in keys:
            self._put(key, key.encode())
        if self._store.list_keys(folder) != keys or any(self._store.get(key) != key.encode() for key in keys):
            return "keys with percent signs, or long ones, come back changed"
        return None

    def listings(self) -> str | None:
        folder, reader = f"{self._folder}list/", self._store.another_client()
        keys = [folder + name for name in ("a/0", "a/1", "b", "c/0", "d", "e/0", "f")]
        for count, key in enumerate(keys, 1):
            self._put(key, b"x")
            if reader.list_keys(folder) != keys[:count]:
                return "a listing lacks an object that was just written"
        if reader.list_keys(folder, keys[1]) != keys[2:]:
            return "a listing from a given key on is wrong"
        return None if reader.list_names(folder) == list("abcdef") else "a listing of one level is wrong"

    def sizes_and_times(self) -> str | None:
        self._put(f"{self._folder}times/object", b"12345")
        found = self._store.list_objects(f"{self._folder}times/")
        if [each.size for each in found] != [5]:
            return "a listing gives the wrong size"
        if abs(skew := found[0].modified - time.time()) > _MAX_SKEW:
            return f"the store's clock is {abs(skew):,.0f} s from this machine's, and gc's grace period depends on both"
        return None

    def deletes(self) -> str | None:
        folder = f"{self._folder}delete/"
        for name in "abc":
            self._put(folder + name, b"x")
        self._store.delete([f"{folder}a", f"{folder}absent", f"{folder}b"])
        return None if self._store.list_keys(folder) == [f"{folder}c"] else "a listing after a delete is wrong"

    def clean_up(self) -> str | None:
        with suppress(StorageError):
            self._store.delete(self._written)  # a listing may be what is broken
            self._store.remove_folder(self._folder)
            if not self._store.list_keys(self._folder):
                return None
        return f"remove {self._store.locate(self._folder)} yourself"

    def _put(self, key: str, data: bytes) -> None:
        self._written.append(key)
        self._store.put(key, data)
