"""One behaviour at a time. Most of these are faults that other implementations of routing replay have shipped."""

import dataclasses
import threading

import numpy as np
import pytest
import torch

import routelake
from routelake import ModelShape
from routelake.capture import Counters, Recorder, Request, append_thread, finish_launcher
from routelake.errors import InputError, StorageError
from tests.kernels.common import DEVICE

TOKENS = list(range(100, 109))  # eight rows, in two blocks
NOTHING = [None] * 8


def spoil_by_silence(layers):
    del layers[1]


def spoil_with_zeros(layers):
    layers[1].zero_()


def spoil_with_a_large_id(layers):
    layers[1][:, 0] += 256  # the same in its low byte


def spoil_with_floats(layers):
    layers[1] = layers[1].float()


def spoil_with_another_length(layers):
    layers[1] = torch.cat([layers[1], layers[1]])


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize(
    "spoil", [spoil_by_silence, spoil_with_zeros, spoil_with_a_large_id, spoil_with_floats, spoil_with_another_length]
)
def test_a_bad_layer_makes_its_steps_rows_missing_counted_and_logged_by_name(new_driver, caplog, spoil, per_layer):
    driver = new_driver(per_layer=per_layer)
    rows = driver.compute(TOKENS[:8], [0, 1])
    layers = driver.layers(driver.draw(2))
    spoil(layers)
    driver.step(driver.columns(TOKENS[:8], [0, 1], 6), layers)  # over good rows, which must not shine through
    assert driver.finish("a", TOKENS, [0, 1]) == rows[:6] + [None] * 2
    assert driver.reason("a").startswith("layer 1 gave no ids")
    assert "request 'a' lacks 2 of its 8 rows: layer 1" in caplog.text
    assert driver.recorder.counters == Counters(requests=1, rows_captured=6, rows_missing=2)


def test_the_start_up_check_needs_a_step_in_which_every_layer_reported(new_driver):
    driver = new_driver(ModelShape(5, 16, 2, moe_layers=[1, 3, 4]))
    with pytest.raises(InputError, match="no forward pass has run"):
        driver.recorder.check_layers()
    with driver.recorder.dummy_run():
        driver.compute(TOKENS[:8], [0, 1])
        driver.recorder.check_layers()
        layers = driver.layers(driver.draw(8))
        del layers[3]
        driver.step(driver.columns(TOKENS[:8], [0, 1]), layers)
    with pytest.raises(InputError, match="layer 3 handed over no ids"):
        driver.recorder.check_layers()
    assert driver.finish("a", TOKENS, [0, 1]) == NOTHING


def test_layers_numbered_among_the_moe_layers_alone_are_caught(new_driver):
    driver = new_driver(ModelShape(4, 16, 2, moe_layers=[1, 2, 3]))
    driver.step(driver.columns(TOKENS[:8], [0, 1]), dict(enumerate(driver.layers(driver.draw(8)).values())))
    assert driver.finish("a", TOKENS, [0, 1]) == NOTHING
    with pytest.raises(InputError, match="layer 3 handed over no ids"):
        driver.recorder.check_layers()


def test_dense_layers_do_not_shift_the_rest(new_driver):
    driver = new_driver(ModelShape(61, 256, 8, moe_layers=range(3, 61)))
    layers = driver.layers(driver.draw(8))
    driver.step(driver.columns(TOKENS[:8], [0, 1]), layers)
    driver.finish("a", TOKENS, [0, 1])
    assert driver.run.get("a", layers=[3]).experts[:8, 0].tolist() == layers[3].tolist()


@pytest.mark.parametrize(("num_experts", "top_k"), [(256, 8), (256, 1), (512, 22)])
def test_the_highest_expert_fits(new_driver, num_experts, top_k):
    driver = new_driver(ModelShape(2, num_experts, top_k))
    experts = np.tile(num_experts - 1 - np.arange(top_k), (8, 2, 1))
    driver.step(driver.columns(TOKENS[:8], [0, 1]), driver.layers(experts))
    assert driver.finish("a", TOKENS, [0, 1]) == experts.tolist()


@pytest.mark.parametrize("told", [False, True])
def test_kv_that_moves_reads_as_missing_unless_the_recorder_is_told(driver, told):
    driver.compute(TOKENS[:8], [2, 3])  # an earlier request with the very same tokens, and other experts
    driver.finish("earlier", TOKENS, [2, 3])
    rows = driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.allocate([2, 3])
    if told:
        driver.recorder.copy_blocks([0, 1], [2, 3])
    assert driver.finish("a", TOKENS, [2, 3]) == (rows if told else NOTHING)


@pytest.mark.parametrize("difference", ["token", "position"])
def test_one_unexpected_row_voids_its_whole_block_even_if_no_allocation_was_reported(driver, difference):
    rows = driver.compute(TOKENS[:4], [0])
    columns = driver.columns(TOKENS[:8], [0, 1], 4)
    columns[1 if difference == "token" else 2, 3] += 1  # a sibling's block
    driver.step(columns, driver.layers(driver.draw(4)))
    assert driver.finish("a", TOKENS, [0, 1]) == rows + [None] * 4
    assert driver.reason("a") == "their KV block held other tokens"


def test_copies_that_depend_on_each_other_happen_in_order(driver):
    rows = driver.compute(TOKENS[:4], [0])
    driver.recorder.copy_blocks([0, 1], [1, 2])
    assert driver.finish("a", TOKENS[:5], [2]) == rows


def test_the_prompt_from_one_recorder_and_the_rest_from_another_make_one_request(new_driver):
    prefill, decode = new_driver(), new_driver()
    rows = prefill.compute(TOKENS[:5], [0, 1])
    prefill.finish("a", TOKENS[:6], [0, 1], final=False, prompt_tokens=5)
    decode.draw(1)
    rows += decode.compute(TOKENS[:8], [4, 5], 5)
    assert decode.finish("a", TOKENS, [4, 5], start=5, prompt_tokens=5) == rows
    assert decode.run.get("a").complete


def test_preempted_at_token_10_and_finished_at_20_the_first_9_rows_are_the_original_ones(driver):
    tokens, recorder = list(range(20)), driver.recorder
    recorder.set_policy_version(1)
    original = driver.compute(tokens[:9], [0, 1, 2])
    recorder.preempt([Request("a", tokens[:10], [0, 1, 2], prompt_tokens=4)])
    recorder.set_policy_version(2)
    recorder.allocate([2, 1, 0, 3, 4])
    again = driver.compute(tokens[:19], [2, 1, 0, 3, 4])
    assert again[:9] != original
    assert driver.finish("a", tokens, [2, 1, 0, 3, 4], prompt_tokens=4) == original + again[9:]
    assert driver.run.get("a").policy_version[:19].tolist() == [1] * 9 + [2] * 10


def test_a_preemption_before_the_first_token_keeps_nothing(driver):
    driver.compute(TOKENS[:4], [0])
    driver.recorder.preempt([Request("a", TOKENS[:8], [0], computed_tokens=4, prompt_tokens=8)])
    rows = driver.compute(TOKENS[:8], [1, 2])
    assert driver.finish("a", TOKENS, [1, 2]) == rows


def test_a_later_turn_under_new_weights_does_not_overwrite_the_first(driver):
    driver.recorder.set_policy_version(1)
    first = driver.compute(TOKENS[:4], [0])
    driver.finish("a", TOKENS[:5], [0])
    driver.recorder.set_policy_version(2)
    second = driver.compute(TOKENS[:8], [1, 2])
    assert driver.finish("a", TOKENS, [1, 2]) == first + second[4:]
    assert driver.run.get("a").policy_version[:8].tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("keep", [False, True])
def test_an_abort_stores_its_reason_and_keeps_or_drops_the_rows(driver, keep):
    rows = driver.compute(TOKENS[:6], [0, 1])
    driver.recorder.abort([Request("a", TOKENS, [0, 1], computed_tokens=6)], keep=keep, reason="timeout")
    assert driver.rows("a") == (rows + [None] * 2 if keep else NOTHING)
    assert driver.run.get("a").finish_reason == "timeout"
    assert dataclasses.astuple(driver.recorder.counters) == ((1, 0, 6, 2, 0) if keep else (1, 0, 0, 0, 8))


def test_no_row_survives_a_clear_when_ids_and_slots_are_reused(new_driver):
    driver = new_driver(num_host_blocks=2)
    recorder = driver.recorder
    driver.compute(TOKENS[:8], [0, 1])
    recorder.preempt([Request("a", TOKENS, [0, 1])])
    recorder.swap_out([0, 1], [0, 1])
    recorder.clear_requests()
    recorder.swap_in([0, 1], [2, 3])
    assert driver.finish("b", TOKENS, [0, 1]) == driver.finish("c", TOKENS, [2, 3]) == NOTHING
    rows = driver.compute(TOKENS[:8], [0, 1])
    assert driver.finish("a", TOKENS, [0, 1]) == rows


@pytest.mark.parametrize(
    ("ending", "num_computed"),
    [("eos", 5), ("length", 5), ("stop string, with one more step queued", 6), ("eos among accepted drafts", 8)],
)
def test_however_a_request_ends_n_tokens_have_n_minus_1_rows(driver, ending, num_computed):
    rows = driver.compute(TOKENS[:num_computed], [0, 1])
    assert driver.finish("a", TOKENS[:6], [0, 1], computed_tokens=num_computed, finish_reason=ending) == rows[:5]
    assert driver.run.get("a").finish_reason == ending


def test_a_request_with_no_rows_is_stored(driver):
    assert driver.finish("one token", TOKENS[:1], []) == []
    driver.recorder.finish([Request("late start", TOKENS, [0, 1], start=8)])
    driver.recorder.flush()
    assert not driver.run.get("late start").valid.any()
    assert driver.recorder.counters == Counters(requests=2)


def test_an_empty_step_changes_nothing(driver):
    rows = driver.compute(TOKENS[:8], [0, 1])
    driver.step(driver.columns([], []), {})
    driver.compute([], [])
    driver.recorder.finish([])
    driver.recorder.check_layers()
    assert driver.finish("a", TOKENS, [0, 1]) == rows


@pytest.mark.parametrize("marked_by", ["slot", "count"])
def test_five_tokens_padded_to_eight_write_five_rows(driver, marked_by):
    old = driver.compute(TOKENS[:8], [0, 15])  # the last slot, which a padding of -1 must not reach
    columns, experts = driver.columns(TOKENS[:8], [0, 15]), driver.draw(8)
    count = torch.tensor([5], device=DEVICE) if marked_by == "count" else None
    if marked_by == "slot":
        columns[0, 5:] = -1
    driver.step([*columns, count], driver.layers(experts))
    assert driver.finish("a", TOKENS, [0, 15]) == experts[:5].tolist() + old[5:]


def test_rejected_drafts_a_draft_model_and_an_mtp_layer_leave_no_trace(driver):
    rows = driver.compute([*TOKENS[:5], 7, 7, 7], [0, 1])[:5]
    for layer, ids in driver.layers(driver.draw(3)).items():
        driver.recorder.route(layer, ids)
    experts = driver.draw(3)
    layers = driver.layers(experts)
    driver.step(driver.columns(TOKENS[:8], [0, 1], 5), layers | {3: layers[0] + 1})
    driver.recorder.check_layers()
    assert driver.finish("a", TOKENS, [0, 1]) == rows + experts.tolist()


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("habit", ["remaps in place", "reuses one buffer"])
def test_ids_that_the_engine_overwrites_are_logical_per_layer_and_otherwise_missing(new_driver, habit, per_layer):
    driver = new_driver(per_layer=per_layer, extra_columns=1)
    experts, buffer = driver.draw(8), torch.zeros((16, 3), dtype=torch.int64, device=DEVICE)
    with driver.recorder.step(*driver.columns(TOKENS[:8], [0, 1])):
        for layer, ids in driver.layers(experts).items():
            ids = torch.nn.functional.pad(ids, (0, 1), value=16)  # a shared expert
            ids = buffer[:8].copy_(ids) if habit == "reuses one buffer" else ids
            driver.recorder.route(layer, ids)
            ids.add_(1).remainder_(16)
    assert driver.finish("a", TOKENS, [0, 1]) == (experts.tolist() if per_layer else NOTHING)
    if not per_layer:
        with pytest.raises(InputError, match="per_layer=True"):
            driver.recorder.check_layers()


def test_a_layer_that_reports_twice_in_a_step_is_not_believed(driver):
    with driver.recorder.step(*driver.columns(TOKENS[:8], [0, 1])):
        for layer, ids in [*driver.layers(driver.draw(8)).items(), (0, driver.layers(driver.draw(8))[0])]:
            driver.recorder.route(layer, ids)
    assert driver.finish("a", TOKENS, [0, 1]) == NOTHING


def test_a_step_that_fails_records_nothing_and_the_next_one_works(driver):
    with pytest.raises(ZeroDivisionError), driver.recorder.step(*driver.columns(TOKENS[:4], [0])):
        driver.recorder.route(0, driver.layers(driver.draw(4))[0])
        raise ZeroDivisionError
    rows = driver.compute(TOKENS[:8], [0, 1], 4)
    assert driver.finish("a", TOKENS, [0, 1]) == [None] * 4 + rows


@pytest.fixture
def stall(monkeypatch):
    """Makes a driver's writer block, as a full one does while its store is down, until the returned event is set."""
    resume = threading.Event()

    def start(driver):
        append = driver.writer.append
        monkeypatch.setattr(
            driver.writer, "append", lambda *args, **kwargs: resume.wait(60) and append(*args, **kwargs)
        )
        return resume

    yield start
    resume.set()


def test_with_a_stalled_writer_the_engine_goes_on_and_dropped_rows_are_committed_as_missing(new_driver, stall):
    driver = new_driver(staging_bytes=1100)  # room for two requests of 512 bytes
    resume, rows = stall(driver), driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.finish([Request(name, TOKENS, [0, 1]) for name in "abcd"])
    assert driver.recorder.counters == Counters()
    resume.set()
    assert [driver.rows(name) for name in "abcd"] == [rows, rows, NOTHING, NOTHING]
    assert "staging was full" in driver.reason("d")
    assert driver.recorder.counters == Counters(requests=4, rows_captured=16, rows_dropped=16)
    assert driver.finish("e", TOKENS, [0, 1]) == rows


def test_the_backlog_behind_a_stalled_writer_is_bounded(driver, stall, monkeypatch):
    monkeypatch.setattr(finish_launcher, "MAX_BACKLOG_TOKENS", 10)
    resume = stall(driver)
    driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.finish([Request(name, TOKENS, [0, 1]) for name in "abc"])
    resume.set()
    with pytest.raises(StorageError, match="ahead of its writer"):
        driver.recorder.flush()
    assert driver.recorder.counters == Counters(requests=2, lost_requests=1, rows_captured=16, rows_dropped=8)


def test_preempted_rows_beyond_their_bound_are_dropped_and_not_replaced_by_recomputed_ones(driver, monkeypatch):
    monkeypatch.setattr(append_thread, "MAX_HELD_BYTES", 100)
    driver.compute(TOKENS[:4], [0])
    driver.recorder.preempt([Request("a", TOKENS[:5], [0])])
    rows = driver.compute(TOKENS[:8], [1, 2])
    assert driver.finish("a", TOKENS, [1, 2]) == [None] * 4 + rows[4:]


def test_a_recorder_that_may_wait_takes_requests_larger_than_its_staging(new_driver):
    driver = new_driver(staging_bytes=8, when_full="wait")
    rows = driver.compute(TOKENS[:8], [0, 1])
    driver.recorder.finish([Request(name, TOKENS, [0, 1]) for name in "abc"])
    assert [driver.rows(name) for name in "abc"] == [rows] * 3


@pytest.mark.parametrize(
    "fields",
    [{"blocks": [0.5, 1]}, {"blocks": None}, {"start": -1}, {"token_ids": ["a", "b"]}, {"token_ids": []}, {"step": -1}],
    ids=str,
)
def test_a_malformed_request_raises_only_at_flush_and_spares_the_others(driver, fields):
    rows, good = driver.compute(TOKENS[:8], [0, 1]), Request("good", TOKENS, [0, 1])
    driver.recorder.finish([dataclasses.replace(good, request_id="bad", **fields), good])
    with pytest.raises(InputError, match="request 'bad'"):
        driver.recorder.flush()
    assert driver.rows("good") == rows
    assert (driver.run.request_ids(), driver.recorder.counters.lost_requests) == (["good"], 1)


def test_the_engine_may_reuse_its_arrays_and_extend_its_lists_after_a_finish(driver):
    rows = driver.compute(TOKENS[:8], [0, 1])
    array, grows, blocks, labels = np.array(TOKENS), TOKENS[:], np.array([0, 1]), {"domain": "math"}
    driver.recorder.finish([Request("a", array, blocks, labels=labels), Request("b", grows, blocks)])
    array[:], blocks[:], labels["domain"] = 0, 9, "code"
    grows.append(5)
    assert driver.rows("a") == driver.rows("b") == rows
    assert driver.run.get("a").labels == {"domain": "math"}


def test_the_kernels_counts_reach_the_rollup_by_phase_and_cache_flag(lake, driver):
    pytest.importorskip("duckdb")
    rows = np.array(driver.compute(TOKENS[:8], [0, 1]))
    driver.finish("a", TOKENS, [0, 1], cached_tokens=4, prompt_tokens=6)
    assert driver.writer.num_counts == 3
    query = "SELECT expert, tokens FROM expert_load WHERE layer = 2 AND phase = ? AND cached = ? AND tokens > 0"
    for cell, part in ((["prompt", True], rows[:4]), (["prompt", False], rows[4:6]), (["response", False], rows[6:])):
        found = dict(routelake.connect(lake.url).execute(query, cell).fetchall())
        assert found == dict(zip(*np.unique(part[:, 2], return_counts=True), strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 0}, "page_size must be at least 1"),
        ({"when_full": "block"}, "'drop' or 'wait'"),
        ({"device": "meta"}, "CUDA device or the CPU"),
        ({"shape": ModelShape(3, 8, 2)}, "8 experts.*16 experts"),
    ],
)
def test_bad_options_are_refused(driver, options, message):
    with pytest.raises(InputError, match=message):
        Recorder(driver.writer, **{"num_blocks": 4, "page_size": 4, "device": "cpu", **options})
