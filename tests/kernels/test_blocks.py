import numpy as np
import pytest
import torch

from tests.kernels.common import DEVICE, both, on_device

pytestmark = both


def numbered(num_blocks, page_size, start=1):
    return np.arange(start, start + num_blocks * page_size * 50).reshape(num_blocks, page_size, 50)


@pytest.mark.parametrize("page_size", [1, 21])
def test_blocks_are_copied_to_the_host_and_a_source_outside_the_table_empties_its_target(kernels, page_size):
    source, expected = numbered(4, page_size), numbered(3, page_size, start=10**6)
    target = torch.tensor(expected.tolist(), pin_memory=DEVICE.type == "cuda").flatten(0, 1)
    on_card = on_device(source).flatten(0, 1)
    kernels.copy_blocks(DEVICE, on_card, target, page_size, on_device([3, 4, 1, 0, 2, 3]))
    on_card.cpu()  # waits for the kernel
    expected[0], expected[2] = source[3], 0
    np.testing.assert_array_equal(target.numpy(), expected.reshape(-1, 50))
