"""A turn that resends its history is stored from where it is new, and only where no reader could tell."""

import shutil
from dataclasses import replace

import pytest

from routelake import ConflictError, FormatError, Lake, StorageError
from routelake.lake.write import exit_flush
from tests.lake import oracle
from tests.lake.common import SHAPE, failing, rows
from tests.lake.sharing import assert_holds, commit, new_run, rollout, stored_rows, tidy

FIRST = rollout(prompt=70, response=30, seed=1)


def recomputed(segment, seed=99):
    """The same tokens, routed differently."""
    new = rows(len(segment.rows), seed=seed).tolist()
    return replace(segment, rows=tuple(tuple(map(tuple, row)) for row in new))


SECOND = recomputed(rollout(prompt=10, response=20, seed=2, history=FIRST, step=1))


def send(writer, *turns):
    for turn in turns:
        turn.append_to(writer, "agent", SHAPE)
    writer.flush()


def starts(run):
    return [segment.start for segment in run.segments("agent")]


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "lake")


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("commits", ["one", "flushed", "ahead"])
def test_each_position_is_stored_once(tmp_path, commits, share_prefixes):
    run, turns = new_run(tmp_path, share_prefixes=share_prefixes), [FIRST]
    for number in range(5):
        turns.append(recomputed(rollout(10, 20, seed=number + 2, history=turns[-1], step=number), seed=number))
    with run.writer(batch_bytes=1 if commits == "ahead" else 2**20) as writer:
        for some in [[turn] for turn in turns] if commits == "flushed" else [turns]:
            send(writer, *some)
    assert stored_rows(run) == turns[-1].stop - 1
    assert_holds(run, {"agent": turns})
    tidy(run)
    assert_holds(run, {"agent": turns})


def with_item(values, position, value):
    return (*values[:position], value, *values[position + 1 :])


@pytest.mark.parametrize(
    ("first", "second", "start"),
    [
        (replace(FIRST, rows=with_item(FIRST.rows, 80, None)), SECOND, 80),
        (
            replace(FIRST, rows=with_item(FIRST.rows, 8, None)),
            replace(SECOND, rows=with_item(SECOND.rows, 8, None)),
            99,
        ),
        (FIRST, replace(SECOND, logprobs=with_item(SECOND.logprobs, 66, -1.0)), 66),
        (FIRST, replace(SECOND, logprobs=with_item(SECOND.logprobs, 80, -1.0)), 99),
        (FIRST, replace(SECOND, prompt_tokens=65), 65),
        (replace(FIRST, token_ids=None), replace(SECOND, token_ids=None), 99),
        (replace(FIRST, token_ids=None), SECOND, 0),
        (replace(FIRST, step=2), SECOND, 0),
        (replace(FIRST, start=5, rows=FIRST.rows[5:]), SECOND, 0),
        (FIRST, recomputed(replace(FIRST, version=1)), 0),
    ],
)
def test_what_only_the_later_turn_knows_is_kept(run, first, second, start):
    with run.writer() as writer:
        send(writer, first, second)
    assert starts(run) == [first.start, start]
    assert_holds(run, {"agent": [first, second]})


def test_a_changed_history_is_stored_whole_and_is_a_conflict(run):
    with run.writer() as writer:
        send(writer, FIRST, replace(SECOND, token_ids=with_item(SECOND.token_ids, 99, 7)))
    assert starts(run) == [0, 0]
    with pytest.raises(ConflictError, match="position 99"):
        run.get("agent")


@pytest.mark.parametrize("how", [{"request_ids": ["agent"]}, {"prefix": "ag"}, {"steps": range(1)}])
def test_after_a_delete_the_next_turn_is_whole_and_the_one_after_is_cut(run, how):
    third = rollout(10, 20, seed=3, history=SECOND, step=1)
    with run.writer() as writer:
        send(writer, FIRST)
        run.delete(**how)
        send(writer, SECOND)
        run.delete(["another"])
        send(writer, third)
    assert starts(run) == [0, SECOND.stop - 1]
    assert_holds(run, {"agent": [SECOND, third]})


def test_after_retention_the_next_turn_is_whole(lake_url):
    run, other = new_run(lake_url), rollout(10, step=1)
    with run.writer() as writer:
        send(writer, FIRST)
        commit(run, other=other)
        assert run.compact(keep_steps=1).expired_requests == 1
        send(writer, SECOND)
    assert_holds(run, {"agent": SECOND, "other": other}, oracle.load({"agent": [FIRST]}, SHAPE))


def test_a_turn_of_a_later_attempt_is_whole(run):
    with run.writer() as writer:
        send(writer, FIRST)
        attempt = run.rewind(0)
        writer.append("agent", SECOND.token_ids, SECOND.rows, step=1, attempt=attempt)
    assert run.get("agent").complete
    assert run.get("agent").experts[:-1].tolist() == [list(map(list, row)) for row in SECOND.rows]


def test_a_fence_does_not_undo_the_cut(run):
    with run.writer() as writer:
        send(writer, FIRST)
        tidy(run)
        send(writer, SECOND)
    assert starts(run) == [0, 99]
    assert_holds(run, {"agent": [FIRST, SECOND]})


def test_a_turn_does_not_lean_on_a_batch_that_was_lost(tmp_path):
    lake = Lake(tmp_path / "lake")
    run = lake.create_run("run", SHAPE)
    with run.writer(batch_bytes=1, spool_folder=tmp_path / "spool") as writer:
        with failing(lake, lambda method, *_: "put" in method and StorageError("down")), pytest.raises(StorageError):
            send(writer, FIRST, SECOND)
        min((tmp_path / "spool").rglob("*.batch")).write_bytes(b"damaged")
        with pytest.raises(FormatError, match="a batch is lost"):
            writer.flush()
    assert_holds(run, {"agent": SECOND})


@pytest.mark.parametrize("same_writer", [True, False])
def test_a_commit_that_waited_is_not_put_once_its_history_has_expired(tmp_path, same_writer):
    lake, other = Lake(tmp_path / "lake"), rollout(10, step=1)
    run = lake.create_run("run", SHAPE)
    writer = run.writer(spool_folder=tmp_path / "spool")
    send(writer, FIRST)
    commit(run, other=other)
    with failing(lake, lambda method, *_: method == "put_if_absent" and StorageError("down")):
        with pytest.raises(StorageError):
            send(writer, SECOND)
        Lake(tmp_path / "lake").run("run").compact(keep_steps=1)
        if not same_writer:
            writer._queue.halt()
    if not same_writer:
        exit_flush.forget(writer._queue)
        writer = run.writer(spool_folder=shutil.copytree(tmp_path / "spool", tmp_path / "unlocked"))
    writer.close()
    assert_holds(run, {"agent": SECOND, "other": other}, oracle.load({"agent": [FIRST]}, SHAPE))
