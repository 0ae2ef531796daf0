"""What a query fetches, as the store sees it, on a folder and on S3."""

import os
import uuid

import pytest

import routelake
from tests import s3_server
from tests.query import granite

STEPS = 12


@pytest.fixture(scope="module", params=["folder", "s3"])
def lake(request, tmp_path_factory):
    """Two runs with a commit for each step. Each step has two requests, of which one is resent in the last commit."""
    with pytest.MonkeyPatch.context() as patch:
        url = tmp_path_factory.mktemp("pruning")
        if request.param == "s3":
            patch.setitem(os.environ, "AWS_ENDPOINT_URL", request.getfixturevalue("s3_endpoint"))
            url = f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"
        lake, rollout = routelake.Lake(url), granite.rollouts()[1]
        for name in ("a", "b"):
            with lake.create_run(name, granite.SHAPE, buckets=2).writer() as writer:
                for step in range(STEPS):
                    writer.append(f"once-{step}", rollout.token_ids, rollout.experts, step=step)
                    writer.append(f"twice-{step}", rollout.token_ids[:51], rollout.experts[:50], step=step)
                    writer.flush()
                for step in range(STEPS):
                    writer.append(f"twice-{step}", rollout.token_ids, rollout.experts, step=STEPS)
        yield lake


@pytest.fixture
def fetched(lake, monkeypatch):
    """Run a query on a new connection, and return the bytes that it fetched by key."""

    def run(query):
        connection, sizes, get = routelake.connect(lake), {}, lake._store.get

        def counted(key, span=None):
            data = get(key, span)
            sizes.setdefault(key, []).append(len(data))
            return data

        with monkeypatch.context() as patch:
            patch.setattr(lake._store, "get", counted)
            assert connection.sql(query).fetchall()
        return {key: sum(each) for key, each in sizes.items()}

    return run


def files(lake, condition):
    return {file for (file,) in routelake.connect(lake).sql(f"SELECT file FROM segments WHERE {condition}").fetchall()}


@pytest.mark.parametrize("view", ["routing", "token_routing", "tokens"])
@pytest.mark.parametrize("request_id", ["once-5", "twice-5"])
def test_one_request_reads_only_the_files_that_hold_it(lake, fetched, view, request_id):
    condition = f"run = 'b' AND request_id = '{request_id}'"
    assert fetched(f"FROM {view} WHERE {condition}").keys() == files(lake, condition)


def test_a_run_and_its_steps_read_only_their_files(lake, fetched):
    for condition in ("run = 'a'", "run = 'b' AND step IN (2, 9)"):
        assert fetched(f"SELECT sum(expert) FROM routing WHERE layer = 0 AND {condition}").keys() == files(
            lake, condition
        )
    query = "FROM compare_layers('a', 'b', layer := 1, first_step := 3, last_step := 3)"
    assert fetched(query).keys() == files(lake, "request_id IN ('once-3', 'twice-3')")


def test_the_load_of_a_step_reads_one_rollup(fetched):
    [key] = fetched("FROM expert_totals('a', first_step := 4, last_step := 4)")
    assert key.startswith("expert_load/run=a/")


def test_one_layer_reads_a_fraction_of_the_columns(tmp_path, monkeypatch):
    lake = routelake.Lake(tmp_path)
    with lake.create_run("r", granite.SHAPE, buckets=1).writer() as writer:
        for rollout in granite.rollouts():
            granite.append(writer, rollout)
    [file] = tmp_path.glob("tokens/**/*.parquet")
    connection, sizes, get = routelake.connect(lake), [], lake._store.get
    monkeypatch.setattr(lake._store, "get", lambda *args: sizes.append(len(data := get(*args))) or data)
    connection.sql("SELECT expert, count(*) FROM routing WHERE layer = 12 GROUP BY ALL").fetchall()
    assert 0 < sum(sizes) < file.stat().st_size / 4


def test_connecting_merges_no_requests(lake, monkeypatch):
    monkeypatch.setattr("routelake.lake.read.snapshot.merge", lambda segments: pytest.fail("merged"))
    assert routelake.connect(lake).sql("SELECT count(*) FROM internal.runs").fetchall() == [(2,)]
