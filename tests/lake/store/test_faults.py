"""S3's failures, injected between boto3 and a real server."""

import pickle

import numpy as np
import pytest

import routelake
from routelake import StorageError
from routelake.lake.store import s3
from tests import s3_server
from tests.lake import fault_proxy
from tests.lake.common import SHAPE, files_in, put, rows, tokens
from tests.lake.fault_proxy import Fault, error

FAULTS = {
    "slow-down": error(503, "SlowDown"),
    "internal-error": error(500, "InternalError"),
    "reset": fault_proxy.reset,
    "time-out": fault_proxy.hang,
    "lost-reply": fault_proxy.lose_reply,
}


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with fault_proxy.serve(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def lake(proxy, s3_url):
    return routelake.Lake(s3_url)


def inject(proxy, *arguments):
    proxy.faults.append(Fault(*arguments))
    return proxy.faults[-1]


def assert_stored_once(run, experts):
    [segment] = run.segments("a")
    np.testing.assert_array_equal(segment.experts[:-1], experts)
    assert run.verify().ok


@pytest.mark.parametrize("action", FAULTS.values(), ids=FAULTS)
def test_a_passing_fault_on_any_put_or_get_goes_unnoticed(proxy, lake, action, monkeypatch):
    if action is fault_proxy.hang:
        monkeypatch.setattr(s3, "READ_TIMEOUT", 1.5)
    faults = [
        inject(proxy, method, area, action) for method in ("PUT", "GET") for area in ("/runs/", "/tokens/", "/commits/")
    ]
    run = lake.create_run("run", SHAPE)
    assert_stored_once(run, put(run, "a"))
    assert [fault.hits for fault in faults] == [1] * 6


@pytest.mark.parametrize("action", [FAULTS["slow-down"], FAULTS["lost-reply"]], ids=["slow-down", "lost-reply"])
def test_a_commit_that_outlasts_the_retries_fails_the_flush_and_later_lands_once(proxy, lake, action):
    run = lake.create_run("run", SHAPE)
    fault = inject(proxy, "PUT", "/commits/", action, float("inf"))
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError, match=r"cannot write .*/commits/"):
            writer.flush()
        fault.times = 0
    assert_stored_once(run, rows(5))


def test_a_refused_write_is_never_reported_as_done_and_stays_in_the_spool(proxy, lake, spool_folder):
    run = lake.create_run("run", SHAPE)
    fault = inject(proxy, "PUT", "", error(403, "AccessDenied"), float("inf"))
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError, match=f"AccessDenied.*the data is in the spool, {spool_folder}"):
            writer.flush()
        [batch] = spool_folder.rglob("*.batch")
        assert (run.request_ids(), writer.stats.spool_bytes) == ([], batch.stat().st_size)
        fault.times = 0
    assert_stored_once(run, rows(5))
    assert files_in(spool_folder) == []


@pytest.mark.parametrize("answer", [(409, "ConditionalRequestConflict"), (429, "TooManyRequests")])
def test_a_conditional_put_that_meets_another_is_tried_again(proxy, lake, answer):
    fault = inject(proxy, "PUT", "", error(*answer), 2)
    run = lake.create_run("run", SHAPE)
    assert_stored_once(run, put(run, "a"))
    assert fault.hits == 2


def test_a_writer_that_gc_fenced_gets_412_and_goes_on_under_a_new_id(lake):
    run = lake.create_run("run", SHAPE)
    with run.writer() as writer:
        writer.append("before", tokens(6), rows(5))
        writer.flush()
        lake.gc(grace=0)
        writer.append("a", tokens(6), rows(5))
    lake.gc(grace=0)
    assert_stored_once(run, rows(5))
    assert [cursor.fenced for _, cursor in sorted(run._snapshot().state.cursors.items())] == [True, False]


def test_a_body_that_is_cut_short_is_fetched_again(proxy, lake):
    run = lake.create_run("run", SHAPE)
    experts = put(run, "a", 500)
    fault = inject(proxy, "GET", "/tokens/", fault_proxy.cut_body, 2)
    assert_stored_once(run, experts)
    assert fault.hits == 2


def test_a_listing_that_fails_is_an_error_and_never_an_empty_run(proxy, lake):
    run = lake.create_run("run", SHAPE)
    put(run, "a")
    inject(proxy, "GET", "list-type", error(403, "AccessDenied"))
    with pytest.raises(StorageError, match=r"cannot list .* AccessDenied"):
        run.request_ids()


def test_listings_are_read_to_their_last_page(lake):
    lake._store._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    run = lake.create_run("run", SHAPE, buckets=1)
    with run.writer() as writer:
        for number in range(5):
            put(run, f"alone-{number}")
            writer.append(f"together-{number}", tokens(6), rows(5))
            writer.flush()
    assert len(lake.run("run").request_ids()) == 10
    run.compact()
    assert len(lake.gc(grace=0).files) == 10 + 10 + 6 + 10 + 5  # token files, rollups, receipts, commits, markers
    assert len(lake.run("run").get_many(run.request_ids())) == 10


def test_keys_that_a_batch_delete_left_are_tried_again_or_reported(proxy, lake):
    run = lake.create_run("run", SHAPE)
    put(run, "a"), put(run, "a")
    run.compact()
    fault = inject(proxy, "POST", "delete", fault_proxy.fail_one_key, float("inf"))
    with pytest.raises(StorageError, match="cannot delete 1 objects") as raised:
        lake.gc(grace=0)
    assert proxy.undeleted[0] in str(raised.value)
    fault.times = fault.hits + 1
    assert len(lake.gc(grace=0).files) == 1
    assert lake.gc(grace=0).files == ()


@pytest.mark.skipif(not s3_server.MINIO, reason="moto takes any credentials")
def test_credentials_that_expire_are_looked_up_again(proxy, s3_url, monkeypatch, tmp_path):
    def issue(secret):
        file.write_text(f"[default]\naws_access_key_id={s3_server.KEY}\naws_secret_access_key={secret}\n")

    file = tmp_path / "credentials"
    routelake.Lake(s3_url).create_run("run", SHAPE)
    run = pickle.loads(pickle.dumps(routelake.Lake(s3_url).run("run")))  # with no client yet
    issue("out-of-date")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    inject(proxy, "GET", "", error(400, "ExpiredToken"))
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        for _ in range(2):
            with pytest.raises(StorageError, match="refused the credentials"):
                writer.flush()
        issue(s3_server.SECRET)
    assert_stored_once(run, rows(5))


def test_lakes_share_a_client_only_while_the_settings_are_the_same(s3_url, monkeypatch, tmp_path):
    def client():
        return routelake.Lake(s3_url)._store._client

    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    first = client()
    assert client() is first
    (tmp_path / "config").write_text("[default]\nmax_attempts = 7\n")
    assert client().meta.config.retries["total_max_attempts"] == 7
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert client().meta.region_name == "eu-west-1"
