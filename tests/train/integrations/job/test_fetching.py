from pathlib import Path

import numpy as np
import pytest

import routelake
from routelake.train.integrations.job.fetching import fetch_fitted, locate
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings
from tests.lake import fault_proxy
from tests.train.samples import SHAPE, append, content, new_run

TOKENS, EXPERTS, _ = content("whole", 6)


@pytest.fixture
def run(tmp_path):
    run = new_run(tmp_path / "lake")
    with run.writer() as writer:
        append(writer, "whole")
        append(writer, "gap", gap=2)
        append(writer, "late", final=False)
    return run


def fetched(run, key, tokens, missing):
    settings, tally = Settings(lake="unused", run="run", missing=missing, timeout=0.01), Tally()
    [routing] = fetch_fitted(locate(run, [key], settings, tally), [key], [tokens], SHAPE, settings, tally)
    assert routing.token_ids.tolist() == list(tokens) and tally.wait_seconds > 0
    return routing, tally


@pytest.mark.parametrize(
    ("tokens", "num_valid"),
    [
        (TOKENS, 5),
        ([*TOKENS, 1], 5),
        ([*TOKENS, 9, 9, 9], 5),
        ([*TOKENS[:5], 1], 5),
        (TOKENS[:3], 3),
        ([*TOKENS[:3], 1], 3),
    ],
    ids=["same", "EOS appended", "tool tail", "EOS for the last", "cut", "cut with EOS"],
)
def test_what_no_engine_ran_is_not_missing(run, tokens, num_valid):
    routing, tally = fetched(run, "whole", tokens, "stop")
    assert routing.valid.tolist() == [position < num_valid for position in range(len(tokens))]
    assert np.array_equal(routing.experts[:num_valid], EXPERTS[:num_valid])
    assert (tally.missing_requests, tally.missing_tokens) == (0, 0)


@pytest.mark.parametrize(
    ("key", "tokens", "valid", "num_missing", "cause"),
    [
        ("absent", [5, 6, 7], [0, 0, 0], 2, "'absent'"),
        ("gap", content("gap", 6)[0], [1, 1, 0, 1, 1, 0], 1, "no routing at position 2"),
        ("late", [*content("late", 6)[0], 7, 7], [1, 1, 1, 1, 1, 0, 0, 0], 2, "not complete"),
        ("whole", [*TOKENS[:2], 1, *TOKENS[3:]], [1, 1, 0, 0, 0, 0], 3, "at position 2, where the trainer has 1"),
    ],
)
def test_missing_routing_stops_the_job_or_is_counted_and_never_valid(run, key, tokens, valid, num_missing, cause):
    with pytest.raises(routelake.RouteLakeError, match=f"{cause}.*missing='native'"):
        fetched(run, key, tokens, "stop")
    routing, tally = fetched(run, key, tokens, "native")
    assert routing.valid.tolist() == valid
    assert (tally.missing_requests, tally.missing_tokens) == (1, num_missing)


def test_damage_stops_only_a_job_that_needs_its_routing(run):
    for path in map(Path, run.files()):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(routelake.FormatError):
        fetched(run, "whole", TOKENS, "stop")
    routing, tally = fetched(run, "whole", TOKENS, "native")
    assert not routing.valid.any() and tally.missing_tokens == 5


def test_a_fetch_waits_out_a_short_outage(s3_url, s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with fault_proxy.serve(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with (run := new_run(s3_url)).writer() as writer:
            append(writer, "whole")
        plans = run.locate(["whole"])
        proxy.faults.append(outage := fault_proxy.Fault("GET", "", fault_proxy.error(503, "SlowDown"), 3))
        [routing] = fetch_fitted(plans, ["whole"], [TOKENS], SHAPE, Settings(lake=s3_url, run="run"), Tally())
    assert outage.hits == 3 and np.array_equal(routing.experts[:5], EXPERTS)
