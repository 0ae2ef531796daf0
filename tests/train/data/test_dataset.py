import threading
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from routelake import ConflictError, IncompleteError, InputError, Lake, ModelShape, NotFoundError
from routelake.lake.store.files import FolderStore
from routelake.train import Collator, RoutingDataset, collate
from routelake.train.data.reading import BatchReader
from tests.train.samples import append, content, ids_of, new_run

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes|set_vital)")

IDS = [f"r{number:02}" for number in range(30)]


def fill(run):
    """Three steps of ten requests, in groups of five."""
    with run.writer() as writer:
        for number, name in enumerate(IDS):
            labels = {"domain": ["math", "code", "it's"][number % 3]}
            append(writer, name, 3 + number % 11, step=number // 10, group=f"g{number // 5}", labels=labels)
            writer.annotate(name, reward=number / 10)
        append(writer, "open", step=0, final=False)
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fill(new_run(tmp_path_factory.mktemp("lake")))


def assert_same_batch(found, expected):
    for name, value in vars(expected).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(getattr(found, name), value, rtol=0, atol=0, equal_nan=True)
        else:
            assert getattr(found, name) == value, name


def test_it_yields_what_was_written_for_each_complete_request(lake_url):
    batches = list(RoutingDataset(fill(new_run(lake_url)), 8))
    assert ids_of(batches) == IDS
    for batch in batches:
        for row, (name, length) in enumerate(zip(batch.request_ids, batch.lengths, strict=True)):
            tokens, experts, _ = content(name, 3 + int(name[1:]) % 11)
            assert batch.input_ids[row, :length].tolist() == tokens.tolist()
            assert batch.experts[row][batch.valid[row]].tolist() == experts.tolist()
            assert batch.annotations[row] == {"reward": int(name[1:]) / 10}


@pytest.mark.parametrize(
    ("choice", "numbers"),
    [
        ({"steps": 1}, range(10, 20)),
        ({"steps": [0, 2]}, [*range(10), *range(20, 30)]),
        ({"steps": range(2, 10**15)}, range(20, 30)),
        ({"request_ids": ["r07", "r21", "r02", "r07"]}, [7, 21, 2]),
        ({"labels": {"domain": "it's"}}, range(2, 30, 3)),
        ({"labels": {"domain": ["math", "code"]}, "steps": 0}, [0, 1, 3, 4, 6, 7, 9]),
        ({"where": "annotations['reward'] > 2.65 AND run = 'run'"}, [27, 28, 29]),
        ({"where": "tokens = (SELECT max(tokens) FROM requests)"}, [10, 21]),
        ({"where": "labels['domain'] = 'code'", "request_ids": ["r04", "r03", "r01"]}, [4, 1]),
    ],
)
def test_requests_are_chosen_by_steps_ids_labels_and_sql(run, choice, numbers):
    assert ids_of(RoutingDataset(run, 4, **choice)) == [IDS[number] for number in numbers]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 9}, NotFoundError, "no complete request that matches"),
        ({"request_ids": []}, NotFoundError, "no complete request that matches"),
        ({"request_ids": ["r01", "nobody"]}, NotFoundError, "no request 'nobody'"),
        ({"request_ids": ["open"]}, IncompleteError, "'open'.* not complete"),
        ({"request_ids": "r01"}, InputError, "list of texts"),
        ({"where": "reward > 1"}, InputError, "reward"),
        ({"where": "true; DROP VIEW requests"}, InputError, "where="),
        ({"where": f"EXISTS (FROM read_text('{__file__}'))"}, InputError, "disabled"),
        ({"steps": "3"}, InputError, "a step"),
        ({"labels": ["math"]}, InputError, "labels must map"),
        ({"layers": [0]}, InputError, "layer 0 has no routing"),
        ({"rank": 1}, InputError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, InputError, "rank must be at most 1"),
        ({"batch_size": 0}, InputError, "batch_size"),
        ({"collator": collate}, InputError, "Collator"),
    ],
)
def test_a_bad_choice_fails_at_once_and_is_named(run, options, error, message):
    with pytest.raises(error, match=message):
        RoutingDataset(run, **options)


def test_a_conflict_raises_unless_its_status_leaves_it_out():
    run = fill(new_run())
    with run.writer() as writer:
        writer.append("r03", [1] * 9, content("r03", 9)[1], step=0)
    with pytest.raises(ConflictError, match="r03"):
        list(RoutingDataset(run))
    assert set(IDS) - set(ids_of(RoutingDataset(run, where="status = 'complete'"))) == {"r03"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_stay_in_one_batch_on_one_rank(run, shuffle):
    options = {"keep_groups": True, "shuffle": shuffle, "world_size": 2}
    batches = [batch for rank in range(2) for batch in RoutingDataset(run, 2, rank=rank, **options)]
    assert sorted(ids_of(batches)) == IDS
    assert sorted(len(batch.groups) for batch in batches) == [5, 5, 10, 10]
    assert all(batch.groups == tuple(group for group in batch.groups[::5] for _ in range(5)) for batch in batches)


def test_requests_without_a_group_are_not_one_group():
    run = new_run()
    with run.writer() as writer:
        for name, group in [("a", None), ("b", "g"), ("c", None), ("d", "g")]:
            append(writer, name, group=group)
    assert sorted(batch.request_ids for batch in RoutingDataset(run, 1, keep_groups=True)) == [
        ("a",),
        ("b", "d"),
        ("c",),
    ]


@pytest.mark.parametrize("layout", ["right", "packed"])
def test_a_rank_for_which_nothing_is_left_gets_a_batch_of_padding(run, layout):
    [batch] = RoutingDataset(run, request_ids=["r00"], rank=1, world_size=2, collator=Collator(layout=layout))
    assert (batch.request_ids, batch.targets.tolist(), batch.valid.tolist()) == ((), [[-100]], [[False]])


def test_a_shuffle_follows_the_seed_and_the_epoch_but_not_compaction():
    run = fill(new_run())
    dataset = RoutingDataset(run, 4, shuffle=True, seed=3, window_tokens=100)
    first = ids_of(dataset)
    assert sorted(first) == IDS != first
    assert ids_of(RoutingDataset(run, 4, shuffle=True, seed=4, window_tokens=100)) != first
    run.compact()
    assert ids_of(RoutingDataset(run, 4, shuffle=True, seed=3, window_tokens=100)) == ids_of(dataset) == first
    dataset.set_epoch(1)
    assert ids_of(dataset) != first


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
@pytest.mark.parametrize(("positions", "max_length"), [(None, None), (None, 6), (slice(4, -1), None)])
def test_fetching_only_a_ranks_slices_gives_what_collating_whole_requests_does(run, layout, positions, max_length):
    for rank in range(3):
        collator = Collator(layout=layout, max_length=max_length, context_parallel=(rank, 3))
        for batch in RoutingDataset(run, 16, layers=[3, 1], positions=positions, collator=collator):
            assert_same_batch(batch, collator(run.get_many(batch.request_ids, [3, 1], positions)))


def test_without_a_collator_a_batch_is_a_list_that_a_loader_can_collate(run):
    dataset = RoutingDataset(run, 16, collator=None)
    assert [[routing.request_id for routing in batch] for batch in dataset] == [IDS[:16], IDS[16:]]
    assert ids_of(DataLoader(dataset, batch_size=None, collate_fn=collate)) == IDS


@pytest.fixture
def fetched(monkeypatch):
    """A function that gives the bytes of token files that one pass over a dataset reads."""
    sizes, get = [], FolderStore.get

    def counted(store, key, span=None):
        data = get(store, key, span)
        sizes.append(len(data) if key.startswith("tokens/") else 0)
        return data

    def measure(url, **options):
        dataset = RoutingDataset(Lake(url).run("run"), **options)
        sizes.clear()
        list(dataset)
        return sum(sizes)

    monkeypatch.setattr(FolderStore, "get", counted)
    return measure


@pytest.mark.parametrize(
    ("lengths", "options", "share"),
    [
        ([400] * 640, {"rank": 3, "world_size": 8}, 0.25),
        ([256] * 1024, {"rank": 3, "world_size": 16}, 2 / 16),
        ([256] * 1024, {"rank": 3, "world_size": 8, "shuffle": True}, 2 / 8),
        ([400] * 640, {"layers": range(2, 4)}, 0.4),
        ([65_536] * 2, {"collator": Collator(context_parallel=(1, 4))}, 0.45),
        ([65_536] * 2, {"collator": Collator(max_length=8000)}, 0.2),
    ],
)
def test_a_rank_fetches_only_its_requests_layers_and_positions(tmp_path, fetched, lengths, options, share):
    with new_run(tmp_path, ModelShape(8, 256, 8)).writer(batch_bytes=1 << 30, batch_age=60) as writer:
        for number, length in enumerate(lengths):
            append(writer, f"r{number:03}", length, step=0, group=f"g{number // 8:03}")
    assert 0 < fetched(tmp_path, **options) < share * fetched(tmp_path)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_it_fetches_as_many_windows_ahead_as_asked_and_no_more(run, monkeypatch, prefetch):
    reads, read = threading.Semaphore(0), BatchReader.read
    monkeypatch.setattr(BatchReader, "read", lambda *args: (read(*args), reads.release())[0])
    batches = iter(RoutingDataset(run, 2, window_tokens=1, prefetch=prefetch))
    next(batches)
    assert all(reads.acquire(timeout=30) for _ in range(1 + prefetch))
    assert not reads.acquire(timeout=0.1)


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_on_s3_keep_the_order_and_see_new_epochs(s3_url, start, workers):
    run = fill(new_run(s3_url))
    options = {"batch_size": None, "num_workers": workers, "multiprocessing_context": start, "timeout": 120}
    if start == "fork":
        assert ids_of(DataLoader(RoutingDataset(run, 4, window_tokens=64), **options)) == IDS
    dataset = RoutingDataset(run, 4, shuffle=True, window_tokens=64)
    loader = DataLoader(dataset, persistent_workers=True, **options)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert sorted(batch.request_ids for batch in loader) == sorted(batch.request_ids for batch in dataset)
    assert len(loader) == 8


@pytest.mark.parametrize(("workers", "shuffle", "stop"), [(0, True, 3), (0, False, 8), (2, True, 3), (2, False, 5)])
def test_a_stateful_loader_resumes_where_it_stopped_and_then_starts_afresh(run, workers, shuffle, stop):
    def new_loader(epoch):
        dataset = RoutingDataset(run, 4, shuffle=shuffle, window_tokens=64)
        dataset.set_epoch(epoch)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    whole, loader = ids_of(new_loader(7)), new_loader(7)
    begun = ids_of(islice(loader, stop))
    resumed = new_loader(0)
    resumed.load_state_dict(loader.state_dict())
    assert begun + ids_of(resumed) == whole
    resumed.dataset.set_epoch(8)
    assert ids_of(resumed) == ids_of(new_loader(8))


def test_a_state_from_the_end_of_an_epoch_does_not_swallow_the_next(run):
    loader = StatefulDataLoader(RoutingDataset(run, 4, shuffle=True), batch_size=None)
    list(loader)
    resumed = StatefulDataLoader(RoutingDataset(run, 4, shuffle=True), batch_size=None)
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        each.dataset.set_epoch(1)
    assert ids_of(resumed) == ids_of(loader)


def test_a_state_of_other_requests_is_refused():
    run = fill(new_run())
    whole, one_step = RoutingDataset(run), RoutingDataset(run, 4, steps=1)
    next(iter(one_step))
    with run.writer() as writer:
        append(writer, "later", step=3)
    assert ids_of(whole) == IDS
    with pytest.raises(InputError, match="if the run has grown"):
        RoutingDataset(run).load_state_dict(whole.state_dict())
    again = RoutingDataset(run, 4, steps=1)
    again.load_state_dict(one_step.state_dict())
    assert ids_of(again) == IDS[14:20]
