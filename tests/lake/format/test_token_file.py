import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from routelake import ModelShape
from routelake.lake.format import packing, token_file
from routelake.lake.format.token_file import Layout, Tokens


@pytest.mark.parametrize(
    ("num_layers", "id_bytes", "lengths"),
    [(1, 1, []), (1, 1, [1] * 9000), (1, 4000, [1, 9000]), (1, 1000, [1] * 700), (300, 8, [4096, 1]), (300, 8, [1])],
)
def test_a_file_in_which_nothing_compresses_fits_the_room_that_is_set_aside(num_layers, id_bytes, lengths):
    shape, random, size = ModelShape(num_layers, 256, 8), np.random.default_rng(0), sum(lengths)
    ids = [random.integers(1, 128, id_bytes, np.uint8).tobytes().decode() for _ in lengths]
    starts = random.integers(2**30, size=len(lengths))
    tokens = Tokens(
        random.integers(2**31, size=size, dtype=np.int32),
        random.random(size, np.float32),
        random.integers(2**63, size=size),
        random.integers(-(2**63), 2**63, (num_layers * packing.words_per_layer(shape), size)),
        random.random(size) > 0.02,
    )
    layout = Layout(ids, starts, starts + np.array(lengths, np.int64))
    data = token_file.encode_layout(layout, lambda begin, end: tokens[slice(*layout.first_rows[[begin, end]])], shape)
    read = token_file.decode(data, shape, "file")
    np.testing.assert_array_equal(read.words[:, read.valid], tokens.words[:, tokens.valid])
    np.testing.assert_array_equal(read.policy_version, tokens.policy_version)


def test_row_groups_join_short_segments_and_cut_only_very_long_ones():
    lengths = [3000, 1096, 4096, 100, 16000, 20480, *[1024] * 40, 5]
    shape, size = ModelShape(24, 32, 8), sum(lengths)
    tokens = Tokens(*(np.zeros(size, kind) for kind in "ifq"), np.zeros((24, size), np.int64), np.ones(size, bool))
    ids, starts = [f"r{number}" for number in range(len(lengths))], 10 * np.arange(len(lengths))
    layout = Layout(ids, starts, starts + lengths)
    data = token_file.encode_layout(layout, lambda begin, end: tokens[slice(*layout.first_rows[[begin, end]])], shape)
    file = pq.ParquetFile(pa.BufferReader(data))
    sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
    assert sizes == [4096, 4096, 16100, *[4096] * 15, 5]
    table = file.read()
    assert table["request_id"].to_pylist() == np.repeat(ids, lengths).tolist()
    assert table["segment_row"].to_pylist() == np.repeat(layout.first_rows[:-1], lengths).tolist()
    assert table["position"].to_pylist() == [
        at for ends in zip(starts, layout.stops, strict=True) for at in range(*ends)
    ]
