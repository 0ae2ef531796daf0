import pickle

import numpy as np
import pytest

from routelake import InputError, ModelShape
from routelake.ingest.files import pdtensor
from tests.ingest.samples import DATA, SMALL_OPTIONS, UUID, Sample, refusal, stored


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8"])
@pytest.mark.parametrize("stale", [False, True])
def test_a_reply_of_any_width_ends_before_its_last_token(run, dtype, stale):
    sample = Sample.make()
    (routing,) = stored(run, sample.fastdeploy(dtype=dtype, stale=stale))
    sample.check(routing)
    assert routing.logprobs[5:].tolist() == sample.logprobs


def test_expert_255_of_256_is_no_fill_value(lake):
    sample = Sample.make(shape=ModelShape(2, 256, 1))
    sample.experts[2] = 255
    sample.check(stored(lake.create_run("wide", sample.shape), sample.fastdeploy())[0])


def test_a_row_of_the_fill_value_is_missing(run):
    sample = Sample.make()
    sample.experts[2] = -1
    assert np.flatnonzero(~stored(run, sample.fastdeploy(dtype="u1"))[0].valid).tolist() == [2, 8]


def test_a_request_takes_its_rollout_id_but_no_other_users_name(run):
    (rollout,) = stored(run, Sample.make().fastdeploy(f"chatcmpl-a-b_epoch_15:2:0:1-{UUID}"))
    assert (rollout.request_id, rollout.group) == ("a-b_epoch_15:2:0:1", "a-b_epoch_15")
    assert stored(run, Sample.make().fastdeploy(f"chatcmpl-alice-{UUID}"))[0].request_id == f"chatcmpl-alice-{UUID}"


def test_only_last_turn_deletes_the_turn_before_and_nothing_else(run):
    for rollout in ("d:0:0:1", "d:0:0:10", "d:1:0:1", "d:0:1:1", "d:0:2:1"):
        stored(run, Sample.make().fastdeploy(f"chatcmpl-{rollout}-{UUID}"), only_last_turn=True)
    assert run.request_ids() == ["d:0:0:10", "d:0:2:1", "d:1:0:1"]


def test_a_turn_number_is_never_evaluated(run):
    assert "all numbers" in refusal(run, Sample.make().fastdeploy(), request_id="d:0:1+1:0", only_last_turn=True)


def test_replies_that_cannot_be_placed_are_refused(run):
    reply = Sample.make().fastdeploy()
    assert "--routing-replay-config" in refusal(run, reply | {"routed_experts": None})
    assert "n=1" in refusal(run, reply | {"choices": reply["choices"] * 2})
    assert "does not fit 9 tokens" in refusal(run, reply | {"routed_experts": reply["routed_experts"][:-4]})


@pytest.mark.parametrize("path", sorted((DATA / "paddle").iterdir()), ids=lambda path: path.stem)
def test_what_the_real_paddle_saved_is_read(lake, cli, path):
    assert cli("ingest", path, "--run", "p", "--layers", 2, "--experts", 8, "--top-k", 2).status == 0
    routing = lake.run("p").get(path.stem)
    np.testing.assert_array_equal(routing.experts[:-1], (np.arange(16).reshape(2, 4, 2) % 8).transpose(1, 0, 2))


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(array, protocol=4))


def save_layers(folder, table):
    for index, layer in enumerate(table):
        save(folder / f"layer_{index}.pdtensor", layer)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
def test_every_layout_of_a_store_gives_the_same_routing(lake, cli, tmp_path, dtype):
    sample, store = Sample.make(), tmp_path / "store"
    save_layers(store / "a:0:0:0", sample.table(dtype))
    save(store / "b 1.5%41" / "b 1.5%41.pdtensor", sample.table(dtype))
    save(store / "c.pdtensor", sample.table(dtype, length=8))
    assert cli("ingest", store, "--run", "r", "--format", "fastdeploy", *SMALL_OPTIONS).status == 0
    assert lake.run("r").request_ids() == ["a:0:0:0", "b 1.5%41", "c"]
    for routing in lake.run("r").get_many(lake.run("r").request_ids()):
        sample.check(routing, tokens=False)
        assert routing.layers == (1, 2, 3)


def test_layer_10_follows_layer_9(lake, cli, tmp_path):
    sample = Sample.make(shape=ModelShape(12, 8, 2))
    run = lake.create_run("r", sample.shape)
    save_layers(tmp_path / "a", sample.table())
    assert cli("ingest", tmp_path / "a", "--run", "r").status == 0
    sample.check(run.get("a"), tokens=False)


def test_a_damaged_request_is_reported_and_the_others_are_stored(run, cli, tmp_path):
    table, store = Sample.make().table(), tmp_path / "store"
    save_layers(store / "good", table)
    save_layers(store / "lost", table[:2])
    save_layers(store / "silent", [table[0], np.full_like(table[1], 255), table[2]])
    save(store / "blank.pdtensor", np.full_like(table, 255))
    save(store / "other.pdtensor", table[:2])
    save(store / "large.pdtensor", Sample.make().table(length=1000))
    result = cli("ingest", store, "--run", "r", "--max-bytes", 5000)
    assert (result.status, run.request_ids()) == (1, ["good"])
    for expected in (
        "lost: layer_2.pdtensor is missing",
        "silent: layer_1.pdtensor has 0 rows of routing",
        "blank.pdtensor: it holds only the fill value",
        "other.pdtensor: it holds [2, 16, 2]",
        "past the limit of 5,000",
    ):
        assert expected in result.err


@pytest.mark.parametrize("output", [4, 6])
def test_an_id_that_comes_again_with_other_routing_is_never_joined(run, cli, tmp_path, output):
    first, second = Sample.make(0), Sample.make(1, output=output)
    save(tmp_path / "a.pdtensor", first.table())
    cli("ingest", tmp_path / "a.pdtensor", "--run", "r")
    save(tmp_path / "a.pdtensor", second.table())
    result = cli("ingest", tmp_path / "a.pdtensor", "--run", "r")
    assert result.status == 1 and "--id-prefix" in result.err
    assert cli("ingest", tmp_path / "a.pdtensor", "--run", "r", "--id-prefix", "2/").status == 0
    first.check(run.get("a"), tokens=False)
    second.check(run.get("2/a"), tokens=False)


def test_only_last_turn_holds_across_ingests_and_repeats(run, cli, tmp_path):
    for batch in (["d:0:0:0", "e:0:0:0"], ["d:0:9:0", "d:0:10:0"]):
        for name in batch:
            save(tmp_path / "store" / f"{name}.pdtensor", Sample.make().table())
        assert cli("ingest", tmp_path / "store", "--run", "r", "--only-last-turn").status == 0
    assert run.request_ids() == ["d:0:10:0", "e:0:0:0"]
    before = sorted((tmp_path / "lake").rglob("*"))
    cli("ingest", tmp_path / "store", "--run", "r", "--only-last-turn")
    assert sorted((tmp_path / "lake").rglob("*")) == before


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_calls_anything_else_is_refused_and_not_run(tmp_path, protocol):
    marker = tmp_path / "ran"
    with pytest.raises(InputError, match=r"calls .*open; only plain arrays"):
        pdtensor.loads(pickle.dumps(Calls(open, (str(marker), "w")), protocol))
    assert not marker.exists()


def claiming(shape):
    function, arguments, (version, _, *rest) = np.zeros(4, "u1").__reduce__()
    return pickle.dumps(Calls(function, arguments, (version, shape, *rest)), 4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps(np.array([1], object), 4), "other than a plain integer array"),
        (pickle.dumps(np.zeros(3, "f4"), 4), "does not hold integers"),
        (pickle.dumps({"a": np.zeros(3, "u1")}, 4), "other than a plain integer array"),
        (pickle.dumps(Calls(np.ndarray, ((10**12,),)), 4), "other than a plain integer array"),
        (claiming((10**12,)), "claims to be uint8"),
        (b"\x80\x04\x8e" + (10**12).to_bytes(8, "little"), "cut short"),
        (b"\x80\x04" + b"N" * 10_000, "more than one plain array"),
        (pickle.dumps(np.zeros(300, "u1"), 4)[:-50], "cut short"),
        (b"", "empty"),
    ],
    ids=range(9),
)
def test_a_pickle_of_anything_but_an_integer_array_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        pdtensor.loads(data)
