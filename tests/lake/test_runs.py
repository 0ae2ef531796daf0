import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import routelake
from routelake import FormatError, InputError, Lake, ModelShape, NotFoundError, StorageError
from tests import s3_server
from tests.lake.common import SHAPE, put


def test_creating_a_run_again_opens_it_and_another_shape_or_option_is_refused(lake_url):
    put(Lake(lake_url).create_run("run", SHAPE, buckets=2, model="m", metadata={"lr": 1e-6}), "a")
    run = Lake(lake_url).create_run("run", SHAPE)
    with pytest.raises(InputError, match="has 3 layers, 8 experts, top-2, not 3 layers, 9 experts, top-2"):
        Lake(lake_url).create_run("run", ModelShape(3, 9, 2))
    with pytest.raises(InputError, match="exists with buckets=2, not 4"):
        Lake(lake_url).create_run("run", SHAPE, buckets=4)
    assert (run.request_ids(), run.model, run.metadata) == (["a"], "m", {"lr": 1e-6})


def test_of_many_who_create_a_run_at_once_all_get_the_same(lake_url):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: put(Lake(lake_url).create_run("run", SHAPE), str(number)), range(6)))
    assert Lake(lake_url).run("run").request_ids() == list("012345")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda lake: ModelShape(3, 4, 5), "top_k must be at most 4"),
        (lambda lake: ModelShape(3, 4, 2, [2, 1]), "rising order"),
        (lambda lake: ModelShape(3, 4, 2, [3]), "at most 2"),
        (lambda lake: lake.create_run("", SHAPE), "must not be empty"),
        (lambda lake: lake.create_run("r", (3, 8, 2)), "ModelShape"),
        (lambda lake: lake.create_run("r", SHAPE, partitioning="step"), "'bucket' or 'request'"),
        (lambda lake: lake.create_run("r", SHAPE, rollup_labels="domain"), "a list of texts"),
        (lambda lake: lake.create_run("r", SHAPE, metadata={"x": object()}), "JSON"),
        (lambda lake: Lake("nonesuch://x"), "nonesuch"),
        (lambda lake: Lake("s3://"), "names no bucket"),
        (lambda lake: Lake(Path("s3://bucket/x")), "lacks a slash"),
    ],
)
def test_bad_options_say_why_and_create_nothing(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        make(Lake(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_newer_format_version_is_refused_and_left_as_it_is(tmp_path):
    Lake(tmp_path).create_run("run", SHAPE)
    manifest = tmp_path / "runs" / "run=run" / "run.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    lake = Lake(tmp_path)
    for way in (lambda: lake.run("run"), lambda: lake.create_run("run", SHAPE), lake.gc):
        with pytest.raises(FormatError, match=r"format version 99, .* upgrade routelake"):
            way()
    assert json.loads(manifest.read_text()) == {"format_version": 99}


def test_a_missing_bucket_is_named(s3_url):
    lake = Lake("s3://no-such-bucket/lake")
    for way in (lambda: lake.create_run("run", SHAPE), lambda: lake.run("run"), lambda: routelake.connect(lake)):
        with pytest.raises(StorageError, match="the bucket 'no-such-bucket' does not exist"):
            way()


@pytest.mark.skipif(not s3_server.MINIO, reason="moto takes any credentials")
@pytest.mark.parametrize("setting", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named(s3_url, monkeypatch, setting):
    monkeypatch.setenv(setting, "wrong-one")
    with pytest.raises(StorageError, match="refused the credentials"):
        Lake(s3_url).create_run("run", SHAPE)


def test_an_endpoint_that_is_down_is_named(monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(StorageError, match=r"Could not connect .*127\.0\.0\.1"):
        Lake("s3://bucket/lake").runs()


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Not a directory"):
        Lake(tmp_path / "file").create_run("run", SHAPE)


def test_a_deleted_run_stops_its_readers_and_writers_and_frees_its_name(lake_url):
    lake = Lake(lake_url)
    old = lake.create_run("run", SHAPE)
    put(old, "a")
    lake.delete_run("run")
    assert lake.runs() == []
    new = lake.create_run("run", ModelShape(2, 4, 1))
    put(new, "b")
    with pytest.raises(NotFoundError, match="was deleted"):
        old.get("a")
    with pytest.raises(NotFoundError, match="was deleted"):
        old.finish()
    assert lake.gc().files == ()
    assert {key.split("/")[0] for key in lake.gc(grace=0).files} == {"bookkeeping", "commits", "expert_load", "tokens"}
    assert (new.request_ids(), new.verify().ok) == (["b"], True)


def test_sharing_is_asked_for_but_not_insisted_on(tmp_path):
    lake = Lake(tmp_path)
    assert not lake.create_run("plain", SHAPE).share_prefixes
    assert not lake.create_run("plain", SHAPE, share_prefixes=True).share_prefixes
    assert lake.create_run("shared", SHAPE, share_prefixes=True).share_prefixes
    assert lake.create_run("shared", SHAPE).share_prefixes
    with pytest.raises(InputError, match="exists with share_prefixes=True"):
        lake.create_run("shared", SHAPE, share_prefixes=False)
