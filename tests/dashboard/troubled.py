"""A lake in which everything has gone wrong."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np

import routelake
from routelake.ingest.wrong_rows.causes import Cause
from routelake.lake.internal import UpkeepStatus, manifest_of, store_of
from routelake.lake.upkeep.status import write_upkeep_status

SHAPE = routelake.ModelShape(3, 8, 1, [1, 2])
SERVING_BEGAN = datetime(2026, 3, 1, 14, tzinfo=UTC)
LONG = 32_768


def even(num_rows):
    return (np.arange(num_rows) % 8).repeat(2).reshape(-1, 2, 1)


@contextmanager
def clock_at(time):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return time

    with patch("routelake.lake.format.segment.datetime", Clock):
        yield


def write(url):
    lake = routelake.Lake(url)
    for part in (job, agent, serving):
        part(lake)
    return url


def job(lake):
    """Attempt 0 reaches step 11, and attempt 1 goes from 6 to 9. Layer 2 collapses from step 8.

    Steps 0 and 1 have expired. The trainer routes one choice of 9/1 and three of 9/2 elsewhere.
    """
    run = lake.create_run("job", SHAPE, buckets=1)
    for attempt, steps in enumerate([range(12), range(6, 10)]):
        if attempt:
            run.rewind(6)
        with run.writer(source="engine") as writer:
            for step in steps:
                for number in range(4):
                    experts = even(64) * [[1], [step < 8]]
                    writer.append(f"{step}/{number}", range(65), experts, step=step, prompt_tokens=8)
                    writer.annotate(f"{step}/{number}", reward=attempt + step / 100 - number)
                mismatch = {"routelake/router_mismatch/1": 0.1, "routelake/router_mismatch/2": 0.1 + 0.4 * (step >= 8)}
                writer.log(
                    step, loss=attempt, **mismatch, **{"routelake/router_mismatch": 0.1, "routelake/k3_kl": 1e-4}
                )
    run.compact(keep_steps=8)
    with lake.create_run("job-trainer", SHAPE, metadata={"audit_of": "job"}, buckets=1).writer() as writer:
        for number, moved in enumerate([[], [(20, 1)], [(30, 1), (40, 0), (40, 1)]]):
            experts = even(64) * [[1], [0]]
            for place in moved:
                experts[place] = 7
            writer.append(f"9/{number}", range(65), experts, step=9, prompt_tokens=8)


def agent(lake):
    """A long request of three turns with two gaps, its branches, a conflict, stuck rows, and a writer that died."""
    run = lake.create_run("agent", SHAPE, buckets=1)
    with run.writer(source="engine-1") as writer:
        turns = [(0, 1000, 100, "weights-a"), (999, 20_000, 1200, 4), (20_099, LONG, 21_000, 5)]
        for start, stop, prompt, version in turns:
            experts = even(stop - 1 - start)
            experts[500 : 510 if start == 0 else 0] = -1
            reason = "the engine lost them" if start == 0 else None
            options = {"prompt_tokens": prompt, "policy_version": version, "missing_reason": reason}
            writer.append("long", range(stop), experts, start=start, step=0, episode="task", **options)
        for name in ("retry-1", "retry-2"):
            writer.append(name, range(700), even(99), start=600, parent="long", step=0, episode="task")
        writer.append("torn", range(50), even(49), step=0)
        writer.append("torn", [*range(30), 999, *range(31, 60)], even(59), step=0)
    with run.writer(source="engine-2") as writer:
        writer.append("stuck", range(9), even(8) * 0 - 1, step=0, missing_reason=Cause.STUCK.value)
    with clock_at(datetime.now(UTC) - timedelta(hours=2)):
        writer = run.writer(source="engine-3")
        writer.append("last words", range(9), even(8), step=0)
        writer.flush()
    status = UpkeepStatus(failed_at=datetime.now(UTC), error="the store refused")
    write_upkeep_status(store_of(run), manifest_of(run), status)
    return writer


def serving(lake):
    """No steps: a request every half hour for four hours. Layer 1 collapses after two."""
    with lake.create_run("serving", SHAPE, buckets=1).writer() as writer:
        for number in range(8):
            with clock_at(SERVING_BEGAN + timedelta(minutes=30 * number)):
                writer.append(f"q{number}", range(201), even(200) * [[number < 4], [1]])
