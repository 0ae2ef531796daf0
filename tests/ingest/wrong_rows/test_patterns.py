import numpy as np
import pytest

import routelake
from routelake import ModelShape
from tests.ingest.samples import GRANITE, Sample, b64, npy, refusal, stored

SHAPE = ModelShape(8, 32, 4)


@pytest.mark.parametrize("route", ["vllm", "sglang", "fastdeploy"])
@pytest.mark.parametrize("runs", [[(20, 59)], [(0, 59)], [(3, 12), (30, 50)]])
def test_one_row_for_different_tokens_is_missing_and_counted(lake, caplog, route, runs):
    run, sample, stuck = lake.create_run("r", SHAPE), *(Sample.make(0, 30, 30, SHAPE) for _ in range(2))
    for first, end in runs:
        stuck.experts[first:end] = stuck.experts[first]
    lost = [position for first, end in runs for position in range(first, end)]
    sample.check_all_but(stored(run, getattr(stuck, route)())[0], lost)
    assert f"{len(lost)} rows were stored as missing (the capture was stuck" in caplog.text
    with routelake.connect(lake) as connection:
        assert "stuck" in connection.sql("SELECT missing_reason FROM segments").fetchall()[0][0]


def test_a_real_models_shape_needs_only_three_rows_and_no_token_ids(granite):
    sample = Sample.make(shape=GRANITE)
    sample.experts[5:] = sample.experts[5]
    sample.check_all_but(stored(granite, sample.vllm() | {"prompt_token_ids": None})[0], [5, 6, 7])


def test_a_long_run_of_one_token_keeps_its_rows(granite):
    sample = Sample.make(0, 5, 200, GRANITE)
    sample.output[:], sample.experts[4:] = [7] * 200, sample.experts[4]
    sample.check(stored(granite, sample.vllm())[0])


@pytest.mark.parametrize("shape", [ModelShape(1, 2, 1), ModelShape(2, 4, 2), ModelShape(4, 16, 4)], ids=str)
def test_a_tiny_model_that_often_repeats_itself_keeps_its_rows(lake, shape):
    sample = Sample.make(0, 1000, 1000, shape)
    changes = np.random.default_rng(0).random(1999) < 0.2
    sample.experts = sample.experts[np.cumsum(changes)]
    sample.check(stored(lake.create_run("r", shape), sample.vllm())[0])


def test_blank_rows_are_missing_but_a_capture_that_never_ran_is_refused(run, caplog):
    sample, blank = Sample.make(), Sample.make()
    blank.experts[:] = 0
    assert "captured nothing" in refusal(run, blank.vllm())
    blank.experts[3:] = sample.experts[3:]
    sample.check_all_but(stored(run, blank.vllm())[0], range(3))
    assert "3 rows were stored as missing (the engine sent blank rows)" in caplog.text


def test_the_ids_of_hash_layers_are_dropped_but_not_those_of_a_learned_layer(run):
    sample = Sample.make()
    sample.output[1] = sample.prompt[1]
    reply, table = sample.vllm(), sample.all_layers("u1")
    table[:, 0] = np.arange(16).reshape(8, 2) % 8
    reply["choices"][0]["routed_experts"] = b64(npy(table))
    assert "a dense layer holds routing" in refusal(run, reply)
    table[6, 0] = table[1, 0]
    reply["choices"][0]["routed_experts"] = b64(npy(table))
    sample.check(stored(run, reply)[0])
