import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from routelake.train.data.ranks import Ranks
from routelake.train.data.schedule import Neighbours, Schedule


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.integers(1, 200),
    st.integers(1, 7),
    st.integers(1, 9),
    st.booleans(),
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 50),
)
def test_ranks_get_equally_many_batches_and_every_unit_once(
    num_units, batch_size, size, drop_last, window, shuffle, block
):
    near = Neighbours(np.random.default_rng(0).permutation(num_units), block) if block % 3 else None
    schedules = [
        Schedule(num_units, batch_size, Ranks(rank, size, False), drop_last, window, 5 if shuffle else None, near)
        for rank in range(size)
    ]
    by_rank = [list(schedule.batches(epoch=1)) for schedule in schedules]
    assert {len(batches) for batches in by_rank} == {schedules[0].num_batches}
    sizes = [len(batch) for batches in by_rank for batch in batches]
    units = sorted(int(unit) for batches in by_rank for batch in batches for unit in batch)
    if drop_last:
        assert set(sizes) <= {batch_size}
        assert len(set(units)) == len(units) == num_units - num_units % (batch_size * size)
    else:
        assert units == list(range(num_units))
        assert max(sizes) <= batch_size
        assert min(sizes) > 0 or batch_size == 1 or num_units < size


def test_a_shuffle_mixes_the_whole_run_and_changes_a_ranks_share():
    schedule = Schedule(10_000, 8, Ranks(0, 2, False), False, 64, seed=0)
    first, second = (np.concatenate(list(schedule.batches(epoch))) for epoch in (0, 1))
    assert abs(np.corrcoef(first, np.arange(len(first)))[0, 1]) < 0.2
    assert np.mean(np.abs(np.diff(first)) == 1) < 0.02
    assert 0.35 < np.isin(first, second).mean() < 0.65
