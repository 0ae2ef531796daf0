import math
from contextlib import contextmanager

import pytest

import routelake
from routelake.train.integrations.job import life
from routelake.train.integrations.job.fetching import fetch_fitted, locate
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from tests.lake import fault_proxy
from tests.train.samples import SHAPE, append


@contextmanager
def started(url, first_step, **settings):
    job = life.Job(Settings.read({"lake": url, "run": "run", "upkeep": False} | settings), SHAPE)
    with job.running(first_step) as attempt:
        yield job, attempt


@pytest.mark.parametrize(("first_step", "left"), [(1, []), (2, ["r1"])], ids=["from scratch", "resumed"])
def test_a_second_start_supersedes_the_steps_that_it_repeats(tmp_path, first_step, left):
    with started(tmp_path, 1) as (job, first), job.run.writer() as writer:
        for step in (1, 2):
            append(writer, f"r{step}", step=step)
    with started(tmp_path, first_step) as (again, second):
        assert (first, second, again.run.request_ids()) == (0, 1, left)


def test_a_job_that_may_route_natively_outlives_its_store(s3_url, s3_endpoint, monkeypatch, caplog):
    monkeypatch.setattr(life, "CLOSE_SECONDS", 0.2)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with fault_proxy.serve(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with started(s3_url, 1, missing="native", timeout=0.1) as (job, _):
            refusal, tally = fault_proxy.error(503, "SlowDown"), Tally()
            proxy.faults += [fault_proxy.Fault(method, "", refusal, math.inf) for method in ("GET", "PUT")]
            plans = locate(job.run, ["a"], job.settings, tally)
            [routing] = fetch_fitted(plans, ["a"], [[5, 6, 7]], SHAPE, job.settings, tally)
            assert not routing.valid.any() and job.log(1, tally)["routelake/missing_tokens"] == 2
        assert "not all was stored" in caplog.text
        proxy.faults.clear()
        job._writer.flush()  # in one process it still owns its spool, and would retry only after a pause
        stored = routelake.connect(s3_url).sql("SELECT value FROM step_metrics WHERE name LIKE '%missing_tokens'")
        assert stored.fetchall() == [(2,)]
