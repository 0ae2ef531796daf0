import time

import numpy as np

import routelake
from routelake.lake.catalog.hot_index import read_indexes
from routelake.lake.format.hot_objects import HotKeys
from routelake.lake.store.hot_client import hot_client
from tests.lake.common import rows, tokens


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def append(writer, request_id, num_tokens=6, seed=0, start=0, token_ids=None, **options):
    """Return the rows, once they have been offered to the tier."""
    experts, offered = rows(num_tokens - 1 - start, writer.run.shape, seed), num_offered(writer)
    writer.append(request_id, tokens(num_tokens) if token_ids is None else token_ids, experts, start=start, **options)
    until(lambda: num_offered(writer) > offered)
    return experts


def num_offered(writer):
    return (stats := writer.stats).hot_puts + stats.hot_misses


def client_of(run):
    return hot_client(run._store.hot_tier)


def keys_of(run):
    return HotKeys.of(run._store.url, run._manifest.uid)


def records_of(run, request_id):
    index = read_indexes(client_of(run), keys_of(run), [request_id]).get(request_id, [])
    return [entry.record for entry in index if entry.record]


def answer(run, request_id, **options):
    """All that a `get` says, in a form that can be compared."""
    try:
        routing = run.get(request_id, **options)
    except (routelake.NotFoundError, routelake.ConflictError) as error:
        return type(error)
    return {name: value.tobytes() if isinstance(value, np.ndarray) else value for name, value in vars(routing).items()}
