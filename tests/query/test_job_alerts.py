"""The alerts about a job's life, each with what leads to its evidence."""

from datetime import UTC, datetime, timedelta

import pytest

import routelake
from routelake.ingest.wrong_rows.causes import Cause
from routelake.lake.internal import UpkeepStatus, manifest_of, store_of
from routelake.lake.upkeep.status import write_upkeep_status
from routelake.query.tallies import STUCK
from tests.lake.common import SHAPE, rows, tokens


@pytest.fixture
def run(tmp_path):
    return routelake.Lake(tmp_path / "lake").create_run("my job", SHAPE, buckets=1)


@pytest.fixture
def found(tmp_path):
    def ask(kind, columns):
        query = f"SELECT {columns} FROM alerts WHERE kind = ? ORDER BY ALL"
        return routelake.connect(tmp_path / "lake").execute(query, [kind]).fetchall()

    return ask


@pytest.fixture
def set_clock(monkeypatch):
    def to(minutes_ago):
        class Clock(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(UTC) - timedelta(minutes=minutes_ago)

        monkeypatch.setattr("routelake.lake.format.segment.datetime", Clock)

    return to


def write(writer, name, steps, each=4):
    for step in steps:
        for number in range(each):
            writer.append(f"{name}/{step}/{number}", tokens(4), rows(3), step=step)
        writer.flush()


@pytest.mark.parametrize("same_writer", [False, True])
def test_steps_that_go_back_name_the_command_and_a_rewind_ends_it(run, found, same_writer):
    with run.writer() as first, run.writer() as second:
        write(first, "a", range(8))
        assert found("steps_went_back", "step") == []
        write(first if same_writer else second, "b", range(3, 10))
    run.compact()
    [(step, last_step, message)] = found("steps_went_back", "step, last_step, message")
    assert (step, last_step) == (3, 7) and message.endswith("routelake rewind LAKE --run 'my job' --step 3")
    run.rewind(3)
    with run.writer() as writer:
        write(writer, "b", range(3, 6))
    assert found("steps_went_back", "step") == []


def test_a_rewind_that_did_not_go_far_enough_is_reported(run, found):
    with run.writer() as writer:
        write(writer, "a", range(8))
    run.rewind(6)
    with run.writer() as writer:
        write(writer, "b", [3])
    assert found("steps_went_back", "step, last_step") == [(3, 5)]


def test_stragglers_and_slow_replicas_are_no_restart(run, found):
    with run.writer() as fast, run.writer() as slow:
        write(slow, "slow", [0])
        for step in range(6):
            write(fast, "fast", [step])
            write(fast, f"late{step}", range(max(step - 2, 0), step), each=1)
        write(slow, "slow", range(1, 6))
    assert found("steps_went_back", "step") == []


def test_a_restart_is_reported_where_retention_has_dropped_the_first_of_the_two(run, found):
    with run.writer() as writer:
        write(writer, "a", range(12), each=1)
    run.compact(keep_steps=4)
    with run.writer() as writer:
        write(writer, "b", [5], each=1)
    assert found("steps_went_back", "step, last_step") == [(5, 11)]


@pytest.mark.parametrize("compacted", [False, True])
def test_conflicts_say_where_they_lie(run, found, tmp_path, compacted):
    other = tokens(20).copy()
    other[7] += 1
    with run.writer() as writer:
        for request_id in ("resent", "continued", "sound"):
            writer.append(request_id, tokens(20)[:10], rows(9), step=1)
        writer.append("resent", other, rows(19), step=2)
        writer.append("continued", other, rows(10), start=9, step=3)
        writer.append("sound", tokens(20), rows(10), start=9, step=3)
    if compacted:
        run.compact()
    connection = routelake.connect(tmp_path / "lake")
    places = connection.sql("SELECT request_id, step, start, stop FROM conflicts ORDER BY ALL").fetchall()
    assert places == [("continued", 3, 0, 9), ("resent", 2, 7, 8)]
    assert connection.sql("SELECT request_id FROM requests WHERE status = 'complete'").fetchall() == [("sound",)]
    assert found("conflict", "request_id, step, value") == [("continued", 3, 0), ("resent", 2, 7)]


def test_upkeep_is_overdue_when_a_loop_has_stopped_succeeding(run, found, tmp_path):
    def after(minutes, **status):
        succeeded_at = minutes and datetime.now(UTC) - timedelta(minutes=minutes)
        write_upkeep_status(store_of(run), manifest_of(run), UpkeepStatus(succeeded_at=succeeded_at, **status))
        return found("upkeep_overdue", "message")

    assert found("upkeep_overdue", "message") == after(14, every=30) == after(60, every=600) == after(9999) == []
    assert after(60, every=30) == [("upkeep last succeeded 60 minutes ago: see that routelake upkeep is running",)]
    assert after(None, failed_at=datetime.now(UTC), error="no store") == [("upkeep has never succeeded: no store",)]
    with run.upkeep(keep_steps=5):
        pass
    assert found("upkeep_overdue", "message") == []
    query = "SELECT keep_steps, error, now() - succeeded_at < INTERVAL 1 HOUR FROM upkeep"
    assert routelake.connect(tmp_path / "lake").sql(query).fetchall() == [(5, None, True)]


def test_stuck_rows_lead_to_their_source_and_a_request(run, found):
    assert STUCK in Cause.STUCK
    with run.writer(source="engine-3") as writer:
        for step, reason in enumerate([Cause.ABORTED, Cause.STUCK, Cause.STUCK]):
            writer.append(f"q{step}", tokens(4), rows(3).astype(int) * 0 - 1, step=step, missing_reason=reason.value)
    assert found("stuck_rows", "step, last_step, value, source, request_id") == [(1, 2, 2, "engine-3", "q2")]


def test_a_rising_mismatch_names_its_layer_and_since_when(run, found):
    histories = {
        "routelake/router_mismatch/1": [0.1] * 7 + [0.2, 0.3, 0.4],
        "routelake/router_mismatch/2": [0.1] * 8 + [0.9, 0.1],  # one bad step
        "routelake/router_mismatch/3": [0.001] * 7 + [0.003] * 3,  # still next to nothing
        "routelake/k3_kl": [0.001] * 5 + [0.01] * 5,
        "loss": [1] * 5 + [9] * 5,
    }
    with run.writer() as writer:
        for step in range(10):
            writer.log(step, **{name: values[step] for name, values in histories.items()})
    assert found("rising_mismatch", "metric, layer, step, last_step, value") == [
        ("routelake/k3_kl", None, 5, 9, 0.01),
        ("routelake/router_mismatch/1", 1, 7, 9, 0.3),
    ]


@pytest.mark.parametrize("worst", [float("nan"), float("inf")])
def test_a_mismatch_that_is_no_longer_finite_has_risen(run, found, worst):
    histories = {
        "routelake/k3_kl": [0.001] * 7 + [worst] * 3,
        "routelake/router_mismatch": [worst, 0.1] * 2 + [0.1] * 6,
    }
    with run.writer() as writer:
        for step in range(10):
            writer.log(step, **{name: values[step] for name, values in histories.items()})
    assert found("rising_mismatch", "metric, step, last_step, value") == [("routelake/k3_kl", 7, 9, float("inf"))]


def test_a_writer_is_silent_if_it_is_open_not_replaced_and_past_its_usual_pauses(run, found, set_clock):
    minutes_ago = {"dead": [62, 61, 60], "patient": [160, 100, 40], "replaced": [60], "closed": [60], "busy": [1]}
    writers = {source: run.writer(source=source) for source in minutes_ago}
    for source, times in minutes_ago.items():
        for step, ago in enumerate(times):
            set_clock(ago)
            write(writers[source], source, [step], each=1)
    writers["closed"].close()
    with run.writer(source="replaced") as writer:
        write(writer, "again", [0], each=1)
    assert found("silent_writer", "source, step, round(value / 60), writer NOTNULL") == [("dead", 2, 60, True)]
    run.finish()
    assert found("silent_writer", "source") == []
    for writer in writers.values():
        writer.close()
