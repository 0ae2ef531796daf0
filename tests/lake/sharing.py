"""Requests that have rows in common, and checks that hold a run against the same requests stored whole."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from routelake import Lake
from routelake.lake.internal import LiveRollups, snapshot_of
from tests.lake import oracle
from tests.lake.common import SHAPE, rows
from tests.lake.oracle import Written


def new_run(folder, **options):
    return Lake(folder).create_run("run", SHAPE, **options)


def rollout(prompt=0, response=0, seed=0, history=None, step=0, version=0, start=0):
    """`history`'s tokens and rows, and then a prompt and a response from the seed. Only the response has logprobs."""
    token_ids, known = (history.token_ids, history.rows) if history else ((), ())
    assert not history or history.start == 0
    token_ids += tuple(1000 * seed + position for position in range(prompt + response))
    stop = len(token_ids)
    new = rows(stop - 1 - len(known), seed=seed).tolist()
    all_rows = known + tuple(tuple(map(tuple, row)) for row in new)
    logprobs = (None,) * (stop - response) + tuple(-(seed + number) / 8 for number in range(response))
    return Written(token_ids, stop, start, all_rows[start:], stop - response, 0, logprobs, step, version, True)


def beginning(segment, stop):
    """Its first tokens, each with its row."""
    cut = {"token_ids": segment.token_ids[:stop], "logprobs": segment.logprobs[:stop]}
    return replace(segment, stop=stop, rows=segment.rows[: stop - segment.start], **cut)


def commit(run, **requests):
    with run.writer() as writer:
        for request_id, segment in requests.items():
            segment.append_to(writer, request_id, SHAPE)


def stored_rows(run):
    """Rows with routing in the live token files."""
    return sum(len(pq.read_table(file, columns=["layer_0_0"]).drop_null()) for file in run.files())


def tidy(run):
    run.compact()
    Lake(run._store.url).gc(grace=0)


def assert_holds(run, requests, expired_load=()):
    """`get` and the rollups see these requests, each given as its segments or as its only one."""
    requests = {name: each if isinstance(each, list) else [each] for name, each in requests.items()}
    oracle.assert_reads_equal(Lake(run._store.url).run(run.name), requests)
    assert load_of(run) == oracle.load(requests, SHAPE) + Counter(expired_load)
    assert run.verify().problems == ()


def load_of(run):
    """As `expert_load` has it, without the cost of a connection."""
    rollups, load = LiveRollups(snapshot_of(run)), Counter()
    for key in rollups.steps["rollup_file"].unique().to_pylist():
        for cell, counts in rollups.load(key).cells.items():
            for place, count in np.ndenumerate(counts):
                load[cell.step, cell.phase, cell.policy_version, cell.cached, *place] += int(count)
    assert min(load.values(), default=0) >= 0
    return +load
