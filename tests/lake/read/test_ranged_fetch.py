"""How many calls and bytes a read takes, and that each way through it gives the same rows."""

import numpy as np
import pytest

from routelake import FormatError, Lake, ModelShape, fetch
from routelake.lake.read import slab
from tests.lake.common import calls_to, files_in, flip, rows, tokens

SHAPE = ModelShape(num_layers=12, num_experts=32, top_k=8)
POOL = rows(40_000, SHAPE)


def written(folder, length, count):
    """One file. Request n has the rows of POOL from n * length on."""
    run = Lake(folder).create_run("run", SHAPE, buckets=1)
    with run.writer(batch_age=60) as writer:
        for number in range(count):
            writer.append(f"{number:03}", tokens(length), POOL[number * length :][: length - 1])
    return run.locate(run.request_ids())


def gets(folder, plans, layers=range(12)):
    with calls_to(lake := Lake(folder)) as calls:
        routings = fetch(plans, layers, lake=lake)
    for routing in routings:
        expected = POOL[int(routing.request_id) * routing.num_tokens :][: routing.num_tokens - 1]
        assert np.array_equal(routing.experts[:-1], expected[:, layers])
    return len(calls), sum(len(data) for *_, data in calls) / files_in(folder, "tokens")[0].stat().st_size


@pytest.mark.parametrize(("length", "count"), [(250, 160), (8000, 4), (10, 4)])
def test_a_file_that_is_wanted_whole_takes_one_call(tmp_path, length, count):
    assert gets(tmp_path, written(tmp_path, length, count)[::-1]) == (1, 1)


@pytest.mark.parametrize(("length", "count"), [(250, 160), (8000, 4)])
def test_a_part_of_a_file_costs_little_more_than_that_part(tmp_path, length, count):
    plans = written(tmp_path, length, count)
    assert gets(tmp_path, plans[count // 2 :])[1] < 0.65
    assert gets(tmp_path, plans[:1] + plans[-1:])[1] < 0.55
    assert gets(tmp_path, plans, [7, 3, 4])[1] < 0.7
    assert gets(tmp_path, plans, [0, 1, 2])[1] < 0.35


def test_requests_in_many_slabs_have_arrays_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(slab, "_SLAB_BYTES", 100_000)
    monkeypatch.setattr(slab, "_HUGE_PAGE", 4096)
    plans = written(tmp_path, 250, 40)
    gets(tmp_path, plans[::3] + plans)
    first, again = fetch(plans[:1] * 2)
    assert not np.shares_memory(first.experts, again.experts)


def test_damage_names_only_the_requests_of_its_row_group(tmp_path):
    plans = written(tmp_path, 2048, 8)
    [path] = files_in(tmp_path, "tokens")
    flip(path, path.stat().st_size * 5 // 8)
    with pytest.raises(FormatError, match="cannot read request '004', '005': "):
        fetch(plans)
