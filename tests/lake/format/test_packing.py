import numpy as np
import pytest

from routelake import ModelShape
from routelake.lake.format import packing


@pytest.mark.parametrize("shape", [ModelShape(3, 256, 8), ModelShape(2, 60, 3), ModelShape(2, 600, 10)], ids=str)
@pytest.mark.parametrize("lengths", [[0], [5, 7], [3000], [1, 9000, 2500]], ids=str)
def test_counts_are_those_of_the_ids_in_all_parts(shape, lengths):
    ids = np.random.default_rng(0).integers(shape.num_experts, size=(sum(lengths), shape.num_layers, shape.top_k))
    ids[ids == 7] = 8  # an expert that gets nothing
    first, *more = np.split(packing.pack(ids, shape), np.cumsum(lengths)[:-1], axis=1)
    expected = [np.bincount(layer.ravel(), minlength=shape.num_experts) for layer in ids.transpose(1, 0, 2)]
    np.testing.assert_array_equal(packing.count(first, shape, *more), expected)
