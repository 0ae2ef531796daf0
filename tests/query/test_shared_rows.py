"""The views show whole requests, whatever rows they share."""

from dataclasses import replace

import routelake
from tests.lake import oracle
from tests.lake.catalog.test_inheritance import branch, commit_child, inherited
from tests.lake.common import SHAPE
from tests.lake.sharing import commit, new_run, rollout, tidy


def test_shared_inherited_and_cut_rows_read_as_if_they_were_stored_whole(tmp_path):
    run, first = new_run(tmp_path, share_prefixes=True), rollout(prompt=70, response=30, seed=1)
    follow_up = replace(rollout(5, 10, seed=2, history=first, step=1), cached_tokens=96)  # without first's logprobs
    resent = rollout(5, 10, seed=3, history=first)
    _, child = branch(follow_up, 110, seed=4, step=2)
    with run.writer() as writer:
        for request_id, segment in (("first", first), ("follow-up", follow_up), ("first", resent)):
            segment.append_to(writer, request_id, SHAPE)
    commit_child(run, "child", child, "follow-up")
    requests = {"first": [first, resent], "follow-up": [follow_up], "child": [*inherited([follow_up], child), child]}
    for _ in range(2):
        oracle.assert_views_equal(tmp_path, SHAPE, requests)
        tidy(run)

    commit(run, stranger=rollout(120, seed=9))
    commit_child(run, "misfit", child, "stranger")
    with routelake.connect(tmp_path) as connection:
        segments = connection.sql("SELECT request_id, start, routed_tokens FROM segments ORDER BY ALL").fetchall()
        conflicts = connection.sql("SELECT request_id FROM requests WHERE status = 'conflict'").fetchall()
    assert segments[:4] == [("child", 110, 6), ("first", 0, 99), ("first", 99, 15), ("follow-up", 0, 114)]
    assert conflicts == [("misfit",)]
