"""Routing to write, and ways to look at a lake from outside."""

import os
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from routelake import Lake, ModelShape, StorageError
from routelake.lake.format import keys
from routelake.lake.write import exit_flush

SHAPE = ModelShape(num_layers=3, num_experts=8, top_k=2)
ODD_TEXTS = [
    "a/b",
    "../../x",
    "..",
    "k=v",
    "100%",
    "%2F",
    "*",
    "[a]?",
    'it\'s "q"',
    " a b ",
    "Case",
    "case",
    "日本語🙂",
    "a\nb",
    "é" * 300,
]


def rows(num_rows, shape=SHAPE, seed=0):
    """Random routing [num_rows, MoE layers, K], distinct within a row."""
    draws = np.random.default_rng(seed).random((num_rows, shape.num_moe_layers, shape.num_experts), np.float32)
    return np.argsort(draws)[:, :, : shape.top_k]


def tokens(count):
    return np.arange(100, 100 + count)


def put(run, request_id, num_tokens=6, seed=0, start=0, **options):
    """Commit one segment through a writer of its own, and return its rows."""
    experts = rows(num_tokens - 1 - start, run.shape, seed)
    with run.writer() as writer:
        writer.append(request_id, tokens(num_tokens), experts, start=start, **options)
    return experts


def files_in(folder, area=""):
    """Without the writers' markers, which hold nothing."""
    return sorted(path for path in Path(folder, area).rglob("*") if path.is_file() and not keys.parse_marker(path.name))


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


@contextmanager
def watched(lake, hook):
    """Call hook(method, key, result) after each call to the lake's store."""

    def wrap(method, original):
        def call(key, *args):
            result = original(key, *args)
            hook(method, key, result)
            return result

        return call

    with _wrapped(lake._store, wrap):
        yield


@contextmanager
def _wrapped(store, wrap):
    methods = ["get", "put", "put_if_absent", "list_keys", "list_names", "list_objects", "delete"]
    for method in methods:
        setattr(store, method, wrap(method, getattr(store, method)))
    try:
        yield
    finally:
        for method in methods:
            delattr(store, method)


@contextmanager
def calls_to(lake):
    calls = []
    with watched(lake, lambda *call: calls.append(call)):
        yield calls


@contextmanager
def failing(lake, error_for):
    """Each call to the lake's store first raises error_for(method, key, *arguments), if that is an error."""

    def wrap(method, original):
        def call(key, *args):
            if error := error_for(method, key, *args):
                raise error
            return original(key, *args)

        return call

    with _wrapped(lake._store, wrap):
        yield


def outage(lake):
    return failing(lake, lambda *_: StorageError("the store is down"))


def left_in_a_spool(url, folder, work, fails=lambda method, key: True):
    """A writer does `work`, cannot commit it, and dies. Returns the `spool_folder` that it leaves."""
    lake, spool = Lake(url), Path(folder, uuid.uuid4().hex)
    writer = lake.run("run").writer(spool_folder=spool)
    with failing(lake, lambda method, key, *_: fails(method, key) and StorageError("the store is down")):
        work(writer)
        with pytest.raises(StorageError):
            writer.flush()
        writer._queue.halt()
    exit_flush.forget(writer._queue)
    return shutil.copytree(spool, f"{spool}-unlocked")


def age(folder, seconds):
    for path in Path(folder).rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)
