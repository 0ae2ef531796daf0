"""Stores that speak S3's protocol, each in its own way."""

import numpy as np
import pytest

import routelake
from routelake import StorageError
from routelake.lake.store import open_store, s3_client
from tests.lake.common import SHAPE, files_in, put, rows, tokens
from tests.lake.store.look_alikes import STORES, Ways, serve


def flush_over_a_fence(url):
    lake = routelake.Lake(url)
    run = lake.create_run("a/b é", SHAPE)
    with run.writer() as writer:
        for number in range(3):
            writer.append(str(number), tokens(6), rows(5, seed=number))
            writer.flush()
            assert len(run.request_ids()) == number + 1
        lake.gc(grace=0)
        run.compact()
        writer.append("3", tokens(6), rows(5, seed=3))
    assert lake.gc(grace=0).files
    assert lake.gc(grace=0).files == ()
    for number, routing in enumerate(routelake.Lake(url).run("a/b é").get_many(list("0123"))):
        np.testing.assert_array_equal(routing.experts[:5], rows(5, seed=number))


@pytest.mark.parametrize("ways", STORES.values(), ids=STORES)
def test_a_lake_works_and_the_check_passes(ways, monkeypatch, routelake_cli):
    with serve(ways, monkeypatch) as server:
        ended = routelake_cli("check", server.url)
        assert (ended.status, ended.err, server.objects) == (0, "", {})
        flush_over_a_fence(server.url)
        assert not [key for key in server.objects if key.endswith(".tmp")]


def test_a_store_that_ignores_the_condition_gets_no_run_and_no_commit(monkeypatch, spool_folder):
    with serve(Ways(), monkeypatch) as server:
        routelake.Lake(server.url).create_run("run", SHAPE)
        server.ways = Ways(condition=None)
        lake = routelake.Lake(server.url)
        with pytest.raises(StorageError, match="has no conditional put"):
            lake.create_run("other", SHAPE)
        with lake.run("run").writer() as writer:
            writer.append("a", tokens(6), rows(5))
            with pytest.raises(StorageError, match=r"has no conditional put.*the data is in the spool"):
                writer.flush()
            assert not [key for key in server.objects if ("/commits/" in key and "-at-" not in key) or "other" in key]
            server.ways = Ways()
        assert (lake.run("run").request_ids(), files_in(spool_folder)) == (["a"], [])


def test_its_owner_can_accept_a_look_before_each_put_instead(monkeypatch):
    monkeypatch.setenv("ROUTELAKE_UNCONDITIONAL_PUTS", "1")
    with serve(Ways(condition=None), monkeypatch) as server:
        flush_over_a_fence(server.url)


def test_the_condition_is_tried_once_and_needs_no_right_to_delete(monkeypatch):
    with serve(Ways(may_delete=False), monkeypatch) as server:
        run = routelake.Lake(server.url).create_run("run", SHAPE)
        put(run, "a"), put(run, "b")
        assert [method for method, path, _ in server.requests if path.endswith(".tmp")] == ["PUT", "PUT"]
        server.ways = Ways()
        assert [key[-4:] for key in routelake.Lake(server.url).gc(grace=0).files] == [".tmp"]


def test_a_writer_that_dies_after_trying_the_condition_leaves_no_gap_among_the_writers(monkeypatch):
    def another_writes_and_then_it_dies(keys):
        put(run, "a")
        delete(keys)
        raise SystemExit

    with serve(Ways(), monkeypatch) as server:
        run = routelake.Lake(server.url).create_run("run", SHAPE)
        dying = routelake.Lake(server.url)
        delete, dying._store.delete = dying._store.delete, another_writes_and_then_it_dies
        with pytest.raises(SystemExit):
            dying.run("run").finish()
        assert (run.request_ids(), run.verify().problems) == (["a"], ())


@pytest.mark.parametrize(
    ("ways", "lacking"),
    [
        (Ways(condition=None), "a conditional put does not overwrite: the store ignores"),
        (Ways(racy=True), "of racing conditional puts, one wins"),
        (Ways(late_listing=True), "listings are complete and up to date"),
        (Ways(clock_offset=-7200), "sizes and times of objects, for gc: the store's clock is 7,2"),
        (Ways(may_delete=False), "the check's own files are removed: remove s3://"),
    ],
)
def test_the_check_says_what_is_lacking(ways, lacking, monkeypatch, routelake_cli):
    with serve(ways, monkeypatch) as server:
        ended = routelake_cli("check", server.url)
    assert (ended.status, bool(server.objects)) == (1, not ways.may_delete)
    assert f"LACKING  {lacking}" in ended.out
    assert "cannot hold a lake" in ended.err


def test_amazon_alone_gets_boto3s_checksums(monkeypatch):
    with serve(Ways(), monkeypatch) as server:
        open_store(server.url).put("other", b"data")
        monkeypatch.setattr(s3_client, "_AMAZON", ("127.0.0.1",))
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")  # or the first client would serve
        open_store(server.url).put("amazon", b"data")
    assert ["x-amz-checksum-crc32" in headers for _, _, headers in server.requests] == [False, True]


def test_endpoints_that_need_the_bucket_in_the_host_name_get_it_there(monkeypatch):
    monkeypatch.setattr(s3_client, "_BUCKET_IN_HOST", ("127.0.0.1",))
    assert s3_client.new_client(1).meta.config.s3["addressing_style"] == "virtual"
