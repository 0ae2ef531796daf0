"""The mirror against a pretended scheduler, on a device whose copies to the host arrive late."""

import contextlib

import numpy as np
import pytest
import torch

import routelake
from routelake import InputError, ModelShape
from routelake.capture import Recorder, Request
from routelake.capture.engines.serving.guard import Guard
from routelake.capture.engines.sglang.mirror import SILENT, CacheMirror
from routelake.capture.engines.sglang.ordered_calls import HostCopy

SHAPE = ModelShape(3, 64, 2, moe_layers=(1, 2))
NUM_SLOTS = 32


class Scheduler:
    """A token's routing is [mark, mark + 1] in both MoE layers. The buffer has a shared expert's column too."""

    def __init__(self, writer, device="cpu"):
        self.run, self.device = writer.run, device
        self.recorder = Recorder(writer, num_blocks=NUM_SLOTS + 2, page_size=1, num_host_blocks=8, device=device)
        self.guard = Guard()
        self.ids = torch.full((16, 3, 3), SILENT, dtype=torch.int32, device=device)
        self.tables = torch.zeros((2, 16), dtype=torch.int32, device=device)
        self.mirror = CacheMirror(self, SHAPE, self.ids, self.tables, NUM_SLOTS, contextlib.nullcontext)

    def tensor(self, values):
        host = torch.tensor(values)
        return host if self.device == "cpu" else host.pin_memory().to(self.device, non_blocking=True)

    def step(self, kv_slots, tokens, marks, positions=None, layers=(1, 2), first_row=0):
        self.mirror.before_step()
        for layer in layers:
            self.ids[first_row : first_row + len(marks), layer] = self.tensor([[mark, mark + 1, 64] for mark in marks])
        columns = map(self.tensor, (kv_slots, tokens, positions or list(range(len(tokens)))))
        self.mirror.after_step(*columns, first_row, None)

    def end(self, key, tokens, kv_slots, reason="stop", prompt_tokens=1, **how):
        self.tables[1, : len(kv_slots)] = self.tensor(kv_slots)
        request = Request(
            key, tokens, (), computed_tokens=len(kv_slots), prompt_tokens=prompt_tokens, finish_reason=reason
        )
        self.mirror.end(request, 1, **how)
        self.tables.zero_()  # SGLang reuses the row at once

    def stored(self, key):
        self.mirror.catch_up(wait=True)
        self.recorder.flush()
        return self.run.get(key)

    def marks(self, key):
        routing = self.stored(key)
        assert np.array_equal(routing.experts[routing.valid, 0], routing.experts[routing.valid, 1])
        return [int(row[0, 0]) if valid else None for row, valid in zip(routing.experts, routing.valid, strict=True)][
            :-1
        ]


@pytest.fixture
def writer(tmp_path):
    with routelake.Lake(tmp_path / "lake").create_run("r", SHAPE).writer() as writer:
        yield writer


@pytest.fixture(params=["at once", "late"])
def scheduler(request, writer, monkeypatch):
    monkeypatch.setattr(HostCopy, "has_arrived", lambda _: request.param == "at once")
    scheduler = Scheduler(writer)
    with scheduler.recorder:
        yield scheduler


def test_later_steps_do_not_overwrite_the_rows_of_a_request_that_has_ended(scheduler):
    for key, mark in (("a", 10), ("b", 20), ("c", 30)):
        scheduler.mirror.follow_version(str(mark))
        scheduler.step([4, 9], [7, 8], [mark, mark + 2], first_row=3)
        scheduler.end(key, [7, 8, 9], [4, 9])
    assert [scheduler.marks(key) for key in "abc"] == [[10, 12], [20, 22], [30, 32]]
    assert [scheduler.stored(key).policy_version[0] for key in "abc"] == [10, 20, 30]


def test_a_layer_that_falls_silent_leaves_no_old_ids(scheduler):
    scheduler.step([1], [7], [10])
    scheduler.step([2], [8], [20], positions=[1], layers=[1])
    scheduler.end("a", [7, 8, 9], [1, 2])
    assert scheduler.marks("a") == [10, None]


def test_a_layer_that_was_silent_in_the_warm_up_stops_the_start(scheduler):
    scheduler.ids[:4, 1] = -1
    with pytest.raises(InputError, match="reports none for layer 2"):
        scheduler.mirror.warm_up()


def test_the_accepted_path_of_a_tree_moves_to_the_front(scheduler):
    """The first request's nodes 2 and 3 are cousins, with the same token at the same position."""
    scheduler.end("earlier", [1], [])
    tokens, positions = [5, 6, 7, 7, 8, 1, 2, 3, 4, 4], [0, 1, 2, 2, 1, 0, 1, 1, 1, 1]
    scheduler.step(list(range(10, 20)), tokens, list(range(30, 40)), positions)
    scheduler.mirror.accept_drafts(torch.tensor([[0, 4, 3], [5, 7, -1]]), torch.tensor([2, 1]))
    scheduler.end("a", [5, 8, 7, 9], [10, 11, 12])
    scheduler.end("b", [1, 3, 9], [15, 16])
    assert (scheduler.marks("a"), scheduler.marks("b")) == ([30, 34, 33], [35, 37])


def test_a_path_that_is_shorter_than_its_count_moves_only_what_it_names(scheduler):
    scheduler.step([10, 11, 12], [5, 6, 7], [30, 31, 32], [0, 1, 1])
    scheduler.mirror.accept_drafts(torch.tensor([[0, 2, -1]]), torch.tensor([2]))
    scheduler.end("a", [5, 7, 8, 9], [10, 11, 12])
    assert scheduler.marks("a") == [30, 32, None]


def test_a_retracted_request_keeps_its_rows_through_a_flush_of_the_cache(scheduler):
    scheduler.step([1, 2], [7, 8], [10, 12])
    scheduler.end("a", [7, 8, 9], [1, 2], reason=None, retracted=True)
    scheduler.mirror.cache_emptied()
    scheduler.step([1, 2, 3], [7, 8, 9], [20, 22, 24])
    scheduler.end("a", [7, 8, 9, 5], [1, 2, 3])
    assert scheduler.marks("a") == [10, 12, 24]


def test_the_row_that_sampled_is_kept_when_older_weights_have_cached_its_token(scheduler):
    scheduler.step([1, 2], [7, 8], [10, 12])
    scheduler.mirror.set_version(2)
    scheduler.step([3], [8], [20], positions=[1])
    scheduler.tables[1, :2] = torch.tensor([1, 3])
    scheduler.mirror.spare(1, 1)
    scheduler.step([3], [4], [30])
    scheduler.end("a", [7, 8, 9], [1, 2])
    scheduler.end("next in that row", [7, 8, 9], [1, 2])
    assert (scheduler.marks("a"), scheduler.marks("next in that row")) == ([10, 20], [10, 12])


def test_rows_follow_kv_through_the_host_but_not_from_a_storage_backend(scheduler):
    scheduler.step([1, 2], [7, 8], [10, 12])
    scheduler.mirror.swap_out(torch.tensor([1, 2]), torch.tensor([5, 6]))
    scheduler.step([3, 4], [7, 8], [20, 22])
    scheduler.mirror.refill(torch.tensor([6]))
    scheduler.mirror.swap_in(torch.tensor([5, 6]), torch.tensor([3, 4]))
    scheduler.end("a", [7, 8, 9], [3, 4])
    assert scheduler.marks("a") == [10, None]


def test_kv_from_another_node_has_no_rows_whatever_its_slots_held(scheduler):
    scheduler.step([1, 2, 3], [7, 8, 9], [10, 12, 14])
    scheduler.end("a", [7, 8, 9, 5], [1, 2, 3], num_foreign=2)
    assert scheduler.marks("a") == [None, None, 14]


def test_an_abort_before_the_first_token_leaves_the_rows_to_a_retry(scheduler):
    scheduler.step([1], [7], [10])
    scheduler.end("a", [7, 8], [1], reason="abort", prompt_tokens=2)
    scheduler.step([1, 2], [7, 8], [20, 22])
    scheduler.end("a", [7, 8, 9], [1, 2], prompt_tokens=2)
    assert scheduler.marks("a") == [20, 22]


def test_after_an_error_no_earlier_row_is_trusted(scheduler):
    scheduler.end("earlier", [1], [])
    scheduler.step([1], [7], [10])
    with scheduler.mirror.guard("following a load"):
        raise RuntimeError
    scheduler.step([2], [8], [20], positions=[1])
    scheduler.end("a", [7, 8, 9], [1, 2])
    assert (scheduler.marks("a"), scheduler.guard.num_errors) == ([None, 20], 1)


def test_the_last_version_counts_whoever_gave_it(scheduler):
    mirror = scheduler.mirror
    changes = [(mirror.follow_version, "3"), (mirror.set_version, 7), (mirror.follow_version, "3")]
    changes += [(mirror.follow_version, "4"), (mirror.follow_version, "default")]
    for at, (change, version) in enumerate(changes):
        change(version)
        scheduler.step([at], [7], [10], positions=[at])
    scheduler.end("a", [7] * 6, list(range(5)))
    assert scheduler.stored("a").policy_version[:-1].tolist() == [3, 7, 7, 4, -1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_nothing_waits_for_a_busy_gpu(writer):
    scheduler = Scheduler(writer, "cuda")
    scheduler.mirror.warm_up()
    for round_ in ("loads the kernels", "counts"):
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        busy = torch.cuda.current_stream().record_event()
        for key, mark in (("a", 10), ("b", 20)):
            scheduler.step([4, 9, 5], [7, 3, 8], [mark, 40, mark + 2], positions=[0, 1, 1])
            scheduler.mirror.accept_drafts(scheduler.tensor([[0, 2]]), scheduler.tensor([1]))
            scheduler.mirror.swap_out(scheduler.tensor([4, 9]), torch.tensor([0, 1]))
            scheduler.mirror.swap_in(torch.tensor([0, 1]), scheduler.tensor([20, 21]))
            scheduler.end(round_ + key, [7, 8, 9], [20, 21])
        assert round_ != "counts" or not busy.query()
        assert [scheduler.marks(round_ + key) for key in "ab"] == [[10, 12], [20, 22]]
    scheduler.recorder.close()
