"""Rows that leave the table before their request ends: bursts, preemptions and late endings."""

import threading

import pytest

from routelake.capture import Counters, Request
from routelake.errors import InputError

TOKENS = list(range(100, 109))


def test_a_burst_larger_than_the_staging_loses_nothing_where_a_finish_may_wait(new_driver):
    driver = new_driver(staging_bytes=1100, when_full="wait")  # room for two requests
    rows = driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.finish([Request(str(number), TOKENS, [0, 1]) for number in range(9)])
    assert [driver.rows(str(number)) for number in range(9)] == [rows] * 9


def test_a_stuck_writer_costs_the_engine_one_bounded_wait_and_then_rows(new_driver, monkeypatch):
    driver, resume = new_driver(staging_bytes=1100, when_full="wait", wait_seconds=0.5), threading.Event()
    append = driver.writer.append
    monkeypatch.setattr(driver.writer, "append", lambda *args, **kwargs: resume.wait(60) and append(*args, **kwargs))
    rows = driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.finish([Request(str(number), TOKENS, [0, 1]) for number in range(200)])
    assert driver.recorder.counters == Counters()
    resume.set()
    assert (driver.rows("0"), driver.rows("199")) == (rows, [None] * 8)
    assert driver.finish("later", TOKENS, [0, 1]) == rows


def test_requests_that_share_an_id_keep_their_own_held_rows_by_their_handles(driver):
    first, second = driver.compute(TOKENS[:8], [0, 1]), driver.compute(TOKENS[:8], [2, 3])
    driver.recorder.preempt([Request("?", TOKENS, [0, 1], handle="1"), Request("?", TOKENS, [2, 3], handle="2")])
    driver.recorder.allocate([0, 1, 2, 3])
    assert driver.finish("b", TOKENS, [], handle="2") == second
    assert driver.finish("a", TOKENS[:6], [], handle="1") == first[:5]


def test_held_rows_of_rejected_drafts_give_way_to_the_recomputed_ones(driver):
    held = driver.compute([*TOKENS[:6], 7, 7], [0, 1])  # two drafts, which turn out to be wrong
    driver.recorder.preempt([Request("a", TOKENS[:6], [0, 1], computed_tokens=8)])
    driver.recorder._keep_held("a", 6)
    driver.recorder.allocate([2, 3])
    again = driver.compute(TOKENS[:8], [2, 3])
    assert driver.finish("a", TOKENS, [2, 3]) == held[:6] + again[6:]


def test_a_discarded_request_is_counted_and_not_stored(driver):
    driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.preempt([Request("a", TOKENS, [0, 1])])
    driver.recorder._discard([Request("a", TOKENS, [])])
    driver.recorder.flush()
    assert (driver.run.request_ids(), driver.recorder.counters) == ([], Counters(rows_dropped=8))


@pytest.mark.parametrize("end", ["finish", "abort"])
def test_a_request_that_ends_after_close_is_counted_and_raised(driver, end):
    driver.recorder.close()
    getattr(driver.recorder, end)([Request("late", TOKENS, [0, 1])])
    assert driver.recorder.counters == Counters(lost_requests=1, rows_dropped=8)
    with pytest.raises(InputError, match="'late' ended after the recorder was closed"):
        driver.recorder.flush()
