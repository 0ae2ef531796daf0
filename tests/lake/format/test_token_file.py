import numpy as np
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
