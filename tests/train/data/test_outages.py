import itertools
import time

import pytest

from routelake import StorageError
from routelake.lake.internal import store_of
from routelake.models.patches import wrap
from routelake.train import Follower, RoutingDataset
from tests.train.samples import append, content, ids_of, new_run

NAMES = ["a", "b", "c", "d"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each request is in two commits. Waits take no time."""
    run = new_run(str(tmp_path / "lake"))
    with run.writer() as writer:
        for name in NAMES:
            tokens, experts, _ = content(name, 6)
            writer.append(name, tokens[:4], experts[:3], final=False)
            writer.flush()
            append(writer, name)
    run.finish()
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return run


def fail(run, when):
    """Reading the store fails on the calls, counted from 0, that `when` picks. Returns the failures."""
    store, calls, failures = store_of(run), itertools.count(), []

    def call(original, *args, **kwargs):
        if when(number := next(calls)):
            failures.append(number)
            raise StorageError("the store is away")
        return original(*args, **kwargs)

    for name in dir(store):
        if name.startswith(("get", "list")):
            wrap(store, name, call)
    return failures


LOADERS = [
    lambda run, seconds: Follower(run, timeout=seconds),
    lambda run, seconds: RoutingDataset(run, 1, window_tokens=1, prefetch=0, store_timeout=seconds),
]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("first", range(0, 12, 2))
def test_an_outage_at_any_point_costs_no_request_and_repeats_none(run, loader, first):
    failures = fail(run, lambda number: first <= number < first + 3)
    assert sorted(ids_of(loader(run, 60))) == NAMES
    assert failures


@pytest.mark.parametrize("loader", LOADERS)
def test_an_outage_that_outlasts_the_timeout_raises_rather_than_ends_the_data(run, loader):
    batches = iter(loader(run, 0))
    next(batches)
    fail(run, lambda number: True)
    with pytest.raises(StorageError, match="the store is away"):
        list(batches)
