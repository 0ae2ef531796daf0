"""A child reads as if it had been appended whole, with its parent's rows before its start."""

from dataclasses import replace

import numpy as np
import pytest

import routelake
from routelake import ConflictError, IncompleteError, InputError, Lake
from routelake.lake.internal import snapshot_of
from routelake.lake.upkeep import compaction_round
from tests.lake import oracle
from tests.lake.common import SHAPE, files_in
from tests.lake.sharing import assert_holds, beginning, commit, load_of, new_run, rollout, stored_rows, tidy

PARENT = rollout(prompt=10, response=10, seed=1, step=1, version=1)


def branch(parent, start, seed, **options):
    """A whole request that leaves `parent` at `start`, and its own segment."""
    whole = rollout(prompt=3, response=4, seed=seed, history=beginning(parent, start), **options)
    return whole, replace(whole, start=start, rows=whole.rows[start:])


def inherited(segments, child):
    """As the oracle takes them: the parent's segments up to the child's start, under the child's step."""
    return [
        replace(beginning(each, min(each.stop, child.start)), step=child.step, cached_tokens=child.cached_tokens)
        for each in segments
        if each.start < child.start
    ]


def append_child(writer, request_id, segment, parent):
    keywords = {name: getattr(segment, name) for name in ("start", "prompt_tokens", "cached_tokens", "logprobs")}
    keywords |= {"step": segment.step, "policy_version": segment.version, "parent": parent}
    writer.append(request_id, segment.token_ids, segment.rows, **keywords)


def commit_child(run, *child):
    with run.writer() as writer:
        append_child(writer, *child)


WHOLE, CHILD = branch(PARENT, 15, seed=2, step=2, version=2)
CHILD = replace(CHILD, cached_tokens=8)
EXPECTED = [*inherited([PARENT], CHILD), CHILD]


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path)


@pytest.fixture
def family(run):
    commit(run, parent=PARENT)
    commit_child(run, "child", CHILD, "parent")
    return run


def assert_reads(run, **requests):
    oracle.assert_reads_equal(run, requests)


def test_a_child_has_its_parents_rows_phases_and_logprobs_under_its_own_step(family):
    for _ in range(2):
        assert_holds(family, {"parent": PARENT, "child": EXPECTED})
        assert stored_rows(family) == 19 + 6
        tidy(family)
    assert family.get("child").parent == "parent"
    assert [(segment.start, segment.valid.sum()) for segment in family.segments("child")] == [(15, 6)]


def test_a_child_waits_for_a_parent_that_comes_later(run):
    commit_child(run, "child", CHILD, "parent")
    tidy(run)
    assert not run.get("child").valid[:15].any()
    with pytest.raises(IncompleteError):
        run.get("child", timeout=0.01)
    commit(run, parent=beginning(PARENT, 12))
    tidy(run)
    before = snapshot_of(run)
    assert run.get("child").valid[:15].sum() == 12 and not run.get("child").complete
    rest = replace(PARENT, start=12, rows=PARENT.rows[12:])
    commit(run, parent=rest)
    assert snapshot_of(run).changed_since(before) == {"parent", "child"}
    turns = [beginning(PARENT, 12), rest]
    for _ in range(2):
        assert_holds(run, {"parent": turns, "child": [*inherited(turns, CHILD), CHILD]})
        tidy(run)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_child_outlives_its_parent_and_is_not_its_namesakes(family, tmp_path, compacted):
    if compacted:
        tidy(family)
    family.delete(["parent"])
    namesake = replace(PARENT, rows=PARENT.rows[::-1])
    commit(family, parent=namesake)
    for _ in range(2):
        assert_holds(family, {"parent": namesake, "child": EXPECTED})
        tidy(family)
    assert stored_rows(family) == 19 + 15 + 6
    family.delete(["parent", "child"])
    tidy(family)
    assert files_in(tmp_path, "tokens") == []


def test_a_child_outlives_its_parents_retention(family):
    family.compact(keep_steps=1)
    tidy(family)
    assert_holds(family, {"child": EXPECTED}, oracle.load({"parent": [PARENT]}, SHAPE))


def test_the_load_of_a_child_that_expires_at_once_is_kept_whole(family):
    newer = rollout(5, step=3)
    commit(family, newer=newer)
    family.compact(keep_steps=1)
    assert_holds(family, {"newer": newer}, oracle.load({"parent": [PARENT], "child": EXPECTED}, SHAPE))


def test_a_child_that_comes_after_its_parents_delete_is_incomplete(run):
    commit(run, parent=PARENT)
    run.delete(["parent"])
    commit_child(run, "child", CHILD, "parent")
    assert_holds(run, {"child": CHILD})


@pytest.mark.parametrize("compacted", [False, True])
def test_a_parent_with_other_tokens_is_a_conflict(run, compacted):
    commit(run, parent=rollout(10, 10, seed=7))
    commit_child(run, "child", CHILD, "parent")
    if compacted:
        tidy(run)
    with pytest.raises(ConflictError, match=r"positions 0 to 14.*branch of 'parent'"):
        run.get("child")
    assert snapshot_of(run).conflicts(["parent", "child"]) == {"child"}


@pytest.mark.parametrize("deletes", [[], [["child"], ["parent"]], [["parent"], ["child"]], [["parent", "child"]]])
def test_a_chain_holds_whatever_becomes_of_its_links(family, deletes):
    _, late = branch(WHOLE, 19, seed=3, step=3, version=3)
    _, early = branch(WHOLE, 12, seed=4, step=3, version=3)
    commit_child(family, "late", late, "child")
    commit_child(family, "early", early, "child")
    requests = {"parent": [PARENT], "child": EXPECTED}
    requests |= {"late": [*inherited(EXPECTED, late), late], "early": [*inherited(EXPECTED, early), early]}
    for request_ids in deletes:
        family.delete(request_ids)
        requests = {name: each for name, each in requests.items() if name not in request_ids}
    assert_reads(family, **requests)
    tidy(family)
    assert_holds(family, requests)


def test_a_long_chain_needs_no_deep_stack(run):
    with run.writer() as writer:
        writer.append("0", PARENT.token_ids, PARENT.rows)
        for number in range(1, 1100):
            writer.append(str(number), PARENT.token_ids, PARENT.rows[10:], start=10, parent=str(number - 1))
    assert np.array_equal(run.get("1099").experts[:-1], PARENT.rows)


def test_a_circle_of_parents_is_incomplete_and_a_request_is_not_its_own_parent(run):
    commit_child(run, "a", CHILD, "b")
    commit_child(run, "b", CHILD, "a")
    tidy(run)
    assert_reads(run, a=[CHILD], b=[CHILD])
    with pytest.raises(InputError, match="parent is the request itself"):
        commit_child(run, "c", CHILD, "c")


def test_a_later_turn_of_a_child_may_name_the_parent_again(family):
    turn = rollout(2, 3, seed=5, history=WHOLE, step=2, version=2, start=WHOLE.stop - 1)
    commit_child(family, "child", turn, "parent")
    for _ in range(2):
        assert_reads(family, parent=[PARENT], child=[*EXPECTED, turn])
        tidy(family)


def test_a_parent_may_have_overlaps_holes_and_shared_rows(tmp_path):
    run = new_run(tmp_path, share_prefixes=True)
    first = rollout(prompt=80, response=10, seed=1)
    first = replace(first, rows=(*first.rows[:70], *[None] * 15, *first.rows[85:]))
    second = rollout(5, 5, seed=2, history=first, start=82)
    commit(run, sibling=first, parent=first)
    commit(run, parent=second)
    requests = {"sibling": first, "parent": [first, second]}
    for start in (75, 95):
        _, child = branch(rollout(5, 5, seed=2, history=first), start, seed=start, version=1)
        child = replace(child, rows=tuple(row or PARENT.rows[0] for row in child.rows))
        commit_child(run, f"child-{start}", child, "parent")
        requests[f"child-{start}"] = [*inherited([first, second], child), child]
    for _ in range(2):
        assert_holds(run, requests)
        tidy(run)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_child_keeps_the_parent_that_its_own_attempt_had(run, tmp_path, compacted):
    late_parent, namesake = replace(PARENT, step=5), replace(PARENT, step=5, rows=PARENT.rows[::-1])
    abandoned = replace(CHILD, step=6)
    commit(run, parent=late_parent)
    commit_child(run, "child", CHILD, "parent")
    commit_child(run, "abandoned", abandoned, "parent")
    run.rewind(4)
    commit(run, parent=namesake)
    commit_child(run, "new", CHILD, "parent")
    if compacted:
        tidy(run)
    assert_holds(run, {"parent": namesake, "child": EXPECTED, "new": [*inherited([namesake], CHILD), CHILD]})
    past = {"parent": [late_parent], "child": EXPECTED, "abandoned": [*inherited([PARENT], abandoned), abandoned]}
    assert_reads(Lake(tmp_path).run("run", attempt=0), **past)
    assert load_of(Lake(tmp_path).run("run", attempt=0)) == oracle.load(past, SHAPE)


def test_a_subset_and_a_plan_carry_what_a_child_inherits(family):
    [from_subset] = snapshot_of(family).subset(["child"]).get_many(["child"])
    [from_plan] = routelake.fetch(family.locate(["child"]))
    assert np.array_equal(from_subset.experts[:-1], WHOLE.rows) and np.array_equal(from_plan.experts[:-1], WHOLE.rows)


def test_a_round_that_sees_only_some_commits_binds_no_child(run, monkeypatch):
    monkeypatch.setattr(compaction_round, "ENTRIES_IN_MEMORY", 3)
    resent = rollout(2, 3, seed=5, history=replace(PARENT, rows=PARENT.rows[::-1]), step=1)
    with run.writer() as writer:
        for step in range(8):
            writer.log(step, loss=1.0)
            writer.flush()
        PARENT.append_to(writer, "parent", SHAPE)
    commit(run, parent=resent)
    commit_child(run, "child", CHILD, "parent")
    tidy(run)
    assert_reads(run, parent=[PARENT, resent], child=EXPECTED)
    assert snapshot_of(run).state.checkpoint.head.unsettled == []


def test_a_backlog_that_is_compacted_in_rounds_does_not_part_a_child_from_its_deleted_parent(run, monkeypatch):
    monkeypatch.setattr(compaction_round, "ENTRIES_IN_MEMORY", 3)
    with run.writer() as writer:
        PARENT.append_to(writer, "parent", SHAPE)
        for step in range(8):
            writer.log(step, loss=1.0)
            writer.flush()
        append_child(writer, "child", CHILD, "parent")
    run.delete(["parent"])
    tidy(run)
    assert_reads(run, child=EXPECTED)
