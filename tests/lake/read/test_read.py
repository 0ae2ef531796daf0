import multiprocessing
import pickle
import threading

import numpy as np
import pytest

import routelake
from routelake import IncompleteError, InputError, ModelShape, NotFoundError
from tests.lake.common import ODD_TEXTS, SHAPE, calls_to, failing, files_in, outage, put, rows, tokens


@pytest.mark.parametrize("partitioning", ["bucket", "request"])
def test_requests_come_back_whole_or_in_part_from_every_store(lake_url, partitioning):
    run = routelake.Lake(lake_url).create_run("run", SHAPE, partitioning=partitioning)
    written = {f"r{size}": rows(size, seed=size) for size in (1, 50, 700, 4095, 4096, 13_000)}
    with run.writer() as writer:
        for request_id, experts in written.items():
            writer.append(request_id, tokens(len(experts) + 1), experts)

    run = routelake.Lake(lake_url).run("run")
    order = ["r700", "r13000", "r1", "r700", "r4096", "r50", "r4095"]
    for request_id, routing in zip(order, run.get_many(order), strict=True):
        np.testing.assert_array_equal(routing.experts[:-1], written[request_id])
        np.testing.assert_array_equal(routing.token_ids, tokens(len(written[request_id]) + 1))
    parts = run.get_many(["r13000", "r50", "r50"], [2, 0], [slice(4000, 9000), slice(-5, -1), slice(90, 99)])
    np.testing.assert_array_equal(parts[0].experts, written["r13000"][4000:9000, [2, 0]])
    np.testing.assert_array_equal(parts[1].experts, written["r50"][46:, [2, 0]])
    assert (parts[1].start, parts[1].layers, parts[1].token_ids[0]) == (46, (2, 0), 146)
    assert parts[2].experts.shape == (0, 2, 2)
    assert run.get_many([]) == []


def test_a_range_of_layers_or_positions_fetches_only_its_bytes(s3_url):
    lake, shape = routelake.Lake(s3_url), ModelShape(24, 32, 8)
    run = lake.create_run("run", shape)
    put(run, "a", 33_000)

    def fetched(**part):
        with calls_to(lake) as calls:
            run.get("a", **part)
        return [len(data) for method, key, data in calls if key.startswith("tokens/")]

    assert len(fetched(positions=slice(0, 8192))) == 2  # the footer, and the rows
    whole = sum(fetched())
    assert sum(fetched(layers=range(6, 12))) < 0.35 * whole
    assert sum(fetched(positions=slice(20_000, 20_100))) < 0.15 * whole


@pytest.mark.parametrize("partitioning", ["bucket", "request"])
def test_ids_and_labels_stay_text(lake_url, partitioning, tmp_path):
    lake = routelake.Lake(lake_url)
    run = lake.create_run("../o'dd */run=1", SHAPE, partitioning=partitioning)
    with run.writer() as writer:
        for seed, text in enumerate(ODD_TEXTS):
            writer.append(text, tokens(3), rows(2, seed=seed), group=text, labels={text: text})
    for compacted in (False, True):
        for seed, (text, routing) in enumerate(zip(ODD_TEXTS, run.get_many(ODD_TEXTS), strict=True)):
            assert (routing.request_id, routing.group, routing.labels) == (text, text, {text: text}), compacted
            np.testing.assert_array_equal(routing.experts[:2], rows(2, seed=seed))
        run.compact()
        lake.gc(grace=0)
    assert [each.name for each in lake.runs()] == ["../o'dd */run=1"]
    assert all(path.is_relative_to(tmp_path / "lake") for path in files_in(tmp_path))


def test_what_is_not_there_is_a_key_error_that_names_it(tmp_path):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("run", SHAPE)
    put(run, "a")
    with pytest.raises(KeyError, match="run 'run' has no request 'b', nor 1 more"):
        run.get_many(["a", "b", "c"])
    with pytest.raises(NotFoundError, match="there is no run 'other'"):
        lake.run("other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"request_ids": "a"}, "a list of texts"),
        ({"layers": [3]}, "layer 3 has no routing"),
        ({"layers": 1}, "a list or a range"),
        ({"layers": [1, 1]}, "twice"),
        ({"positions": 3}, "must be a slice"),
        ({"positions": slice(0, 4, 2)}, "without a step"),
        ({"positions": [slice(1), slice(2)]}, "2 slices for 1 requests"),
        ({"timeout": -1}, "0 or more seconds"),
    ],
)
def test_a_bad_read_says_why(tmp_path, arguments, message):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE)
    put(run, "a")
    with pytest.raises(InputError, match=message):
        run.get_many(**{"request_ids": ["a"]} | arguments)


def test_a_read_with_a_timeout_waits_until_the_request_is_complete(tmp_path):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE)
    with pytest.raises(NotFoundError):
        run.get("a", timeout=0.05)
    put(run, "a", 9, start=4)
    assert not run.get("a").complete
    with pytest.raises(IncompleteError, match="'a' of run 'run' is not complete"):
        run.get("a", timeout=0.05)
    prompt = threading.Timer(0.2, put, (run, "a", 5), {"final": False})
    prompt.start()
    assert run.get("a", timeout=60).valid.sum() == 8
    prompt.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_can_be_pickled_and_forked(s3_url):
    run = routelake.Lake(s3_url).create_run("run", SHAPE)
    experts = put(run, "a")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run)).get("a").experts[:5], experts)
    run.get("a")
    child = multiprocessing.get_context("fork").Process(target=lambda: put(run, "b", len(run.get("a").valid)))
    child.start()
    child.join(60)
    assert run.request_ids() == ["a", "b"]


def test_a_poll_is_one_listing(tmp_path):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("run", SHAPE)
    for number in range(20):
        put(run, f"sealed-{number}")
    with run.writer() as writer:
        writer.append("open", tokens(2), rows(1))
        writer.flush()
        assert len(run.request_ids()) == 21
        with calls_to(lake) as calls:
            assert not run.finished
    assert [method for method, *_ in calls] == ["list_names"]
    run.finish()
    assert run.finished


def test_a_get_that_waits_rides_out_an_outage_and_names_one_that_lasts(tmp_path):
    lake, errors = routelake.Lake(tmp_path), [routelake.StorageError("down")] * 3
    put(run := lake.create_run("run", SHAPE), "a")
    with failing(lake, lambda *_: errors and errors.pop()):
        assert run.get("a", timeout=30).complete
    with outage(lake), pytest.raises(routelake.StorageError, match="down"):
        run.get("a", timeout=0.05)


@pytest.mark.parametrize("num_layers", [1, 3, 24, 94])
def test_a_file_of_one_row_group_comes_with_its_footer_in_one_call(s3_url, num_layers):
    lake = routelake.Lake(s3_url)
    run = lake.create_run("run", ModelShape(num_layers, 32, 8))
    put(run, "a", 100)
    with calls_to(lake) as calls:
        run.get("a")
    assert sum(key.startswith("tokens/") for _, key, _ in calls) == 1
