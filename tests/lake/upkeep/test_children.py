"""Compaction binds a child neither before its parent is all there, nor after what it needs has gone."""

from dataclasses import replace

import pytest

from routelake import ConflictError, Lake
from routelake.lake.upkeep import compaction_round
from tests.lake import oracle
from tests.lake.catalog.test_inheritance import CHILD, EXPECTED, PARENT, WHOLE, branch, commit_child, inherited
from tests.lake.common import SHAPE, watched
from tests.lake.sharing import assert_holds, beginning, commit, rollout, tidy
from tests.lake.upkeep.common import ago, tend

TURNS = [beginning(PARENT, 12), replace(PARENT, start=12, rows=PARENT.rows[12:])]
OF_TURNS = [*inherited(TURNS, CHILD), CHILD]


def abandoned(run):
    return Lake(run._store.url).run("run", attempt=0)


@pytest.mark.parametrize("old", [["parent"], ["child"], ["parent", "child"]])
@pytest.mark.parametrize("turns_before", [0, 1])
def test_a_child_goes_on_waiting_when_retention_drops_abandoned_namesakes(run, old, turns_before):
    with ago(hours=2):
        commit(run, **dict.fromkeys(old, rollout(30, seed=9)))
    run.rewind(0)
    commit_child(run, "child", CHILD, "parent")
    for turn in TURNS[:turns_before]:
        commit(run, parent=turn)
    tend(run, keep_for="1h")
    assert abandoned(run).request_ids() == []
    for turn in TURNS[turns_before:]:
        commit(run, parent=turn)
    tend(run)
    assert_holds(run, {"parent": TURNS, "child": OF_TURNS})


def test_an_abandoned_child_is_bound_while_its_namesake_waits(run):
    with ago(hours=2):
        commit(run, parent=PARENT)
    commit_child(run, "child", CHILD, "parent")
    run.rewind(0)
    commit_child(run, "child", CHILD, "parent")
    commit(run, parent=TURNS[0])
    tend(run, keep_for="1h")
    commit(run, parent=TURNS[1])
    tidy(run)
    assert_holds(run, {"parent": TURNS, "child": OF_TURNS})
    oracle.assert_reads_equal(abandoned(run), {"child": EXPECTED})


@pytest.mark.parametrize("turns_before", [0, 1])
def test_an_abandoned_child_waits_for_a_stragglers_parent(run, turns_before):
    commit_child(run, "child", CHILD, "parent")
    with run.writer() as straggler:
        run.rewind(0)
        for number, turn in enumerate(TURNS):
            if number == turns_before:
                tend(run)
            turn.append_to(straggler, "parent", SHAPE)
            straggler.flush()
    run.delete(["parent"], attempt=0)
    tidy(run)
    oracle.assert_reads_equal(abandoned(run), {"child": OF_TURNS})
    assert run.verify().ok


def test_a_backlog_in_rounds_does_not_cut_an_abandoned_child_short(run, monkeypatch):
    monkeypatch.setattr(compaction_round, "ENTRIES_IN_MEMORY", 3)
    commit_child(run, "child", CHILD, "parent")
    with run.writer() as writer:
        for turn in TURNS:
            turn.append_to(writer, "parent", SHAPE)
            for step in range(4):
                writer.log(step, loss=1.0)
                writer.flush()
    run.rewind(0)
    tidy(run)
    oracle.assert_reads_equal(abandoned(run), {"parent": TURNS, "child": OF_TURNS})


@pytest.mark.parametrize("calls_before", range(1, 8))
def test_a_grandchild_keeps_its_rows_if_the_link_is_deleted_during_a_compaction(lake, run, calls_before):
    _, early = branch(WHOLE, 12, seed=4, step=3, version=3)  # all that it inherits is the grandparent's
    commit(run, parent=PARENT)
    commit_child(run, "child", CHILD, "parent")
    commit_child(run, "early", early, "child")
    calls = []

    def delete_the_link(method, *_):
        calls.append(method)
        if len(calls) == calls_before:
            Lake(lake.url).run("run").delete(["child"])

    with watched(lake, delete_the_link):
        run.compact()
    assert_holds(run, {"parent": PARENT, "early": [*inherited(EXPECTED, early), early]})


def test_a_child_that_is_a_conflict_stays_one_when_its_parent_expires(run):
    commit(run, parent=rollout(20, seed=9, step=1))
    commit_child(run, "child", CHILD, "parent")
    tend(run)
    tend(run, keep_steps=1)
    assert run.request_ids() == ["child"]
    with pytest.raises(ConflictError):
        run.get("child")
