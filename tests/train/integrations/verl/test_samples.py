import pickle
import time
from unittest import mock

import pytest

from routelake import IncompleteError, NotFoundError
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.verl.samples import Sample, with_plans
from tests.train.samples import content, new_run

TOKENS, EXPERTS, _ = content("a", 9)
TWO_TURNS = Sample("u_0_0", "a", 9)


@pytest.fixture
def run(tmp_path):
    run = new_run(tmp_path)
    with run.writer() as writer:
        writer.append("a", TOKENS[:4], EXPERTS[:3], prompt_tokens=2)
    return run


def planned(run, samples, **settings):
    return with_plans(run, samples, Settings(lake="", run="run", **{"timeout": 0} | settings), Tally())


def test_each_output_of_a_loop_reads_its_own_key_and_padding_reads_none():
    keys = '[["a", 4], [null, 7]]'
    assert Sample.read("u_3_0", keys, {}) == Sample("u_3_0", "a", 4)
    assert Sample.read("u_3_1", keys, {}) == Sample("u_3_1", None, 7)
    assert Sample.read("pad_0_0", keys, {"is_padding": True}) == Sample("pad_0_0", padding=True)


def test_a_trajectory_that_needs_no_routing_stops_nothing(run):
    assert planned(run, [Sample("u_0_0", None, 0)]) == [Sample("u_0_0", None, 0)]


def test_a_request_that_looks_complete_is_waited_for_until_its_last_turn_is_there(run):
    def second_turn(seconds):
        with run.writer() as writer:
            writer.append("a", TOKENS, EXPERTS[3:], start=3, prompt_tokens=6)

    with mock.patch("routelake.train.integrations.verl.samples.time", wraps=time) as clock:
        clock.sleep = second_turn
        first, both, padding = planned(run, [Sample("u_0_1", "a", 4), TWO_TURNS, Sample("p", padding=True)], timeout=60)
    assert (first.plan.num_tokens, pickle.loads(both.pack()).plan.num_tokens, padding.plan) == (9, 9, None)


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        (TWO_TURNS, IncompleteError, "the last turn of request 'a'"),
        (Sample("u_0_0", "b", 4), NotFoundError, "'b'"),
        (Sample("u_0_0", None, 4), IncompleteError, "trajectory 'u_0_0' trains on tokens that no call"),
    ],
)
def test_routing_that_is_late_or_unknown_stops_the_job_or_has_no_plan(run, sample, error, message):
    with pytest.raises(error, match=message):
        planned(run, [sample])
    assert planned(run, [sample], missing="native") == [sample]
