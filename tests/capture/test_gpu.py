"""What only a real GPU can show: graphs, streams, synchronisation and large tables."""

import time

import numpy as np
import pytest
import torch

from routelake import ModelShape, kernels
from routelake.capture import Request, staging
from routelake.errors import InputError
from tests.capture.driver import PAGE_SIZE
from tests.kernels.common import DEVICE, needs_gpu

pytestmark = needs_gpu
TOKENS = list(range(100, 109))
BUSY_CYCLES = 400_000_000  # about 0.2 s


class Graph:
    """A captured step of `size` tokens whose layers make their ids inside the graph, as a model's do."""

    def __init__(self, driver, size):
        self.driver = driver
        self.columns = torch.zeros((3, size), dtype=torch.int64, device=DEVICE)
        self.count = torch.tensor([size], device=DEVICE)
        self.experts = torch.tensor(driver.draw(size), device=DEVICE)
        self.graph = torch.cuda.CUDAGraph()
        with driver.recorder.dummy_run():
            self.forward()
            with torch.cuda.graph(self.graph):
                self.forward()

    def forward(self):
        with self.driver.recorder.step(*self.columns, self.count):
            for layer in range(3):
                self.driver.recorder.route(layer, self.experts[:, layer].int())
        torch.full((4096,), -1, device=DEVICE)  # the rest of the graph reuses the ids' memory

    def compute(self, tokens, blocks, first=0):
        size, experts = len(tokens) - first, self.driver.draw(len(self.experts))
        self.columns.zero_()  # padding points at a real slot, and only the count says that it is padding
        self.columns[:, :size] = self.driver.columns(tokens, blocks, first)
        self.count.fill_(size)
        self.experts.copy_(torch.tensor(experts))
        self.graph.replay()
        return experts[:size].tolist()


def test_triton_is_the_default_on_a_gpu(driver):
    assert driver.recorder._table.kernels is kernels.TRITON


@pytest.mark.parametrize("per_layer", [False, True])
def test_graphs_of_two_sizes_record_their_real_tokens_under_the_current_version(new_driver, per_layer):
    driver = new_driver(per_layer=per_layer)
    large, small = Graph(driver, 8), Graph(driver, 2)
    driver.recorder.set_policy_version(1)
    rows = large.compute(TOKENS[:5], [0, 1])
    driver.recorder.set_policy_version(2)
    rows += small.compute(TOKENS[:7], [0, 1], 5) + large.compute(TOKENS[:8], [0, 1], 7)
    assert driver.finish("a", TOKENS, [0, 1]) == rows
    assert driver.run.get("a").policy_version[:8].tolist() == [1] * 5 + [2] * 3


def test_suspend_and_dummy_runs_reach_a_graph_that_is_already_captured(driver):
    graph, recorder = Graph(driver, 8), driver.recorder
    rows = graph.compute(TOKENS[:8], [0, 1])
    before = recorder._table.rows.clone()
    with recorder.dummy_run():
        graph.compute(TOKENS[:8], [0, 1])
    assert torch.equal(recorder._table.rows, before)
    recorder.suspend()
    graph.compute(TOKENS[:8], [0, 1], 4)
    assert torch.equal(recorder._table.rows[:, :-2], before[:, :-2])
    recorder.resume()
    assert driver.finish("a", TOKENS, [0, 1]) == rows[:4] + [None] * 4
    rows = graph.compute(TOKENS[:8], [0, 1])
    assert driver.finish("b", TOKENS, [0, 1]) == rows


def test_a_switch_cannot_be_captured_into_a_graph(driver):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device=DEVICE)
        with pytest.raises(InputError, match="cannot be captured"):
            driver.recorder.set_policy_version(3)


@pytest.mark.parametrize("per_layer", [False, True])
def test_no_call_synchronises_and_a_slot_reused_at_once_does_not_leak(new_driver, per_layer):
    driver = new_driver(num_host_blocks=2, per_layer=per_layer)
    recorder, experts = driver.recorder, [driver.draw(8) for _ in range(20)]
    columns, steps = driver.columns(TOKENS[:8], [0, 1]), [driver.layers(one) for one in experts]

    def serve(names):
        for name, layers in zip(names, steps, strict=False):
            recorder.set_policy_version(1)
            recorder.allocate([0, 1])
            driver.step(columns, layers)  # the same tokens in the same slots: only the order of the launches protects
            recorder.copy_blocks([1], [5])
            recorder.swap_out([0], [1])
            recorder.swap_in([1], [4])
            recorder.preempt([Request(f"{name}-moved", TOKENS[:4], [4])])
            recorder.finish([Request(name, TOKENS, [0, 1]), Request(f"{name}-moved", TOKENS, [4, 5])])
            recorder.suspend()
            recorder.resume()
            recorder.clear_requests()

    serve(["warm-up"])
    recorder.flush()
    busy = torch.cuda.Event()
    torch.cuda._sleep(5 * BUSY_CYCLES)
    busy.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        serve([f"r{number}" for number in range(20)])
        assert not busy.query()  # every call returned while the device was still at work
        recorder.flush()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for number, rows in enumerate(experts):
        assert driver.rows(f"r{number}") == driver.rows(f"r{number}-moved") == rows.tolist()


def test_block_lists_and_rows_larger_than_the_pinned_buffers_arrive_whole(new_driver, monkeypatch):
    monkeypatch.setattr(staging, "UPLOAD_WORDS", 16)
    monkeypatch.setattr(staging, "DOWNLOAD_WORDS", 7)
    driver, tokens = new_driver(), list(range(65))
    rows = driver.compute(tokens[:64], range(16))
    torch.cuda._sleep(BUSY_CYCLES)  # so that the pinned buffer is needed again before the device has read it
    for block in range(0, 16, 2):
        driver.recorder.copy_blocks([-1, -1, -1], [block, -2, -3])
    assert driver.finish("a", tokens, range(16)) == [row if at // 4 % 2 else None for at, row in enumerate(rows)]


def test_the_worker_does_not_break_a_graph_that_is_being_captured(driver):
    rows, graph, counter = driver.compute(TOKENS[:8], [0, 1]), torch.cuda.CUDAGraph(), torch.zeros(1, device=DEVICE)
    torch.cuda._sleep(BUSY_CYCLES)
    driver.recorder.finish([Request(name, TOKENS, [0, 1]) for name in "abc"])
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        counter += 1
        deadline = time.monotonic() + 30
        while driver.recorder.counters.requests < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        graph.capture_end()
    graph.replay()
    assert (counter.item(), driver.rows("c")) == (1, rows)


def test_a_table_past_2_to_the_31_elements_is_exact_at_its_last_slot(new_driver):
    num_blocks = 2**31 // (50 * PAGE_SIZE) + 3
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    driver = new_driver(ModelShape(48, 128, 8), num_blocks=num_blocks, staging_bytes=2**20)
    assert driver.recorder._table.rows.numel() > 2**31
    last = num_blocks - 1
    experts = driver.draw(8)
    driver.step(driver.columns(TOKENS[:8], [0, last]).int(), driver.layers(experts.astype(np.int32)))
    assert driver.finish("a", TOKENS, [0, last]) == experts.tolist()
    driver.recorder.copy_blocks([last], [last - 1])
    driver.recorder.allocate([last])
    assert driver.finish("b", TOKENS, [0, last - 1]) == experts.tolist()
    assert driver.finish("c", TOKENS, [0, last]) == experts[:4].tolist() + [None] * 4


def test_the_collective_and_its_kernel_replay_in_a_graph_on_nccl(new_driver, tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0, device_id=DEVICE)
    try:
        driver = new_driver(token_group=torch.distributed.group.WORLD)
        graph = Graph(driver, 8)
        rows = graph.compute(TOKENS[:8], [0, 1])
        assert driver.finish("a", TOKENS, [0, 1]) == rows
        del graph
    finally:
        torch.distributed.destroy_process_group()
