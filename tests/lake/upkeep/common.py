"""Runs in memory, passes on demand, and segments from the past."""

import uuid
from contextlib import contextmanager
from datetime import datetime, timedelta
from unittest import mock

import routelake
from routelake.lake.format import segment
from routelake.lake.upkeep.passes import RunUpkeep, Settings
from tests.lake.common import SHAPE, rows, tokens


def new_run(**options):
    lake = routelake.Lake(f"memory://{uuid.uuid4().hex}")
    return lake, lake.create_run("run", SHAPE, **{"buckets": 1} | options)


def tend(run, keep_steps=None, keep_for=None, keep_bytes=None, grace=0):
    settings = Settings.checked(keep_steps, keep_for, keep_bytes, 1, grace)
    return RunUpkeep(run._store, run._manifest, settings).tend()


def write(run, steps, each=1, num_tokens=6, prefix="s", **options):
    """A commit for each step."""
    with run.writer() as writer:
        for step in steps:
            for number in range(each):
                experts = rows(num_tokens - 1, seed=100 * (step or 0) + number)
                writer.append(f"{prefix}{step}-{number}", tokens(num_tokens), experts, step=step, **options)
            writer.flush()


def steps_of(run):
    return sorted({routing.step for routing in run.get_many(run.request_ids())})


def stored(lake, area=""):
    """The size of each file."""
    return {item.key: item.size for item in lake._store.list_objects(area and f"{area}/")}


@contextmanager
def ago(**span):
    class Then(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) - timedelta(**span)

    with mock.patch.object(segment, "datetime", Then):
        yield
