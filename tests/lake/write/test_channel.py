from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from routelake.lake.write.channel import Channel, pack, unpack


def test_arrays_of_any_size_and_order_arrive_and_outlast_the_next_message():
    random = np.random.default_rng(0)
    big = random.integers(2**62, size=(48, 30_000))  # three do not fit the shared memory
    messages = [[big, np.arange(5), big.T, big + 1, big[:, ::2], big[0]], [big + 2, np.empty(0)]]
    ours, descriptors = Channel.new()
    with closing(ours), closing(Channel(*descriptors)) as theirs, ThreadPoolExecutor(1) as thread:
        arrived = []
        for arrays, (sender, receiver) in zip(messages, [(ours, theirs), (theirs, ours)], strict=True):
            thread.submit(sender.send, pack(arrays))
            arrived.append(unpack(receiver.receive(60)))
    for got, sent in zip(arrived, messages, strict=True):
        for pair in zip(got, sent, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
