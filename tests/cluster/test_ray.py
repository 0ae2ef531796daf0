"""On a real two-node Ray cluster and a real S3 server, results equal those of one process."""

import json
import os
import signal
import uuid
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import routelake
from tests import s3_server
from tests.cluster import ray_cluster
from tests.lake.common import SHAPE, rows, tokens

import ray  # isort: skip  (after ray_cluster has set its environment)
from routelake import cluster  # isort: skip
from routelake.cluster import parts, tasks  # isort: skip

REPLIES = Path(__file__).parents[1] / "ingest" / "data" / "vllm"


@pytest.fixture(scope="module")
def address(s3_endpoint, tmp_path_factory):
    settings = {"AWS_ENDPOINT_URL": s3_endpoint, "ROUTELAKE_SPOOL": str(tmp_path_factory.mktemp("spool"))}
    with mock.patch.dict(os.environ, settings), ray_cluster.serve() as nodes:
        yield nodes.address


@pytest.fixture(scope="module")
def job(address):
    with tasks.connected(address):
        yield


@pytest.fixture
def lake(address, monkeypatch):
    """Two runs over the same requests, in several commits, with resent turns and a delete."""
    monkeypatch.setattr(parts, "PART_BYTES", 600)
    lake = routelake.Lake(f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}")
    for seed, name in enumerate(["a", "b"]):
        with lake.create_run(name, SHAPE).writer() as writer:
            for step in range(2):
                for number in range(8):
                    size = 20 + number + 10 * step
                    experts = rows(size - 1, seed=100 * step + number + seed * (number % 2))
                    writer.append(
                        f"r{number}", tokens(size), experts, step=step, prompt_tokens=size - 6, labels={"n": number}
                    )
                writer.flush()
        lake.run(name).delete(["r3"])
    return lake


def die_once(marker, function, item):
    if not os.path.exists(marker):
        Path(marker).touch()
        function(item)  # its file is written, and its result never arrives
        os.kill(os.getpid(), signal.SIGKILL)
    return function(item)


def contents(lake):
    with routelake.connect(lake) as connection:
        load = "SELECT run, step, phase, layer, expert, sum(tokens) FROM expert_load GROUP BY ALL"
        return [sorted(connection.sql(query).fetchall()) for query in ("FROM routing", load)]


def test_the_commands_join_a_cluster_by_its_address(address, lake, routelake_cli, tmp_path):
    url = lake.url
    compare = "compare", url, "--run", "a", "--other", "b", "--format", "json"
    assert routelake_cli(*compare, "--ray", address).out == routelake_cli(*compare).out
    for name in ("chat_plain", "chat_n2", "completions_plain"):
        (tmp_path / f"{name}.json").write_bytes((REPLIES / f"{name}.json").read_bytes())
    (tmp_path / "bad.json").write_text("{}")
    ingest = "ingest", url, tmp_path, "--layers", 24, "--experts", 32, "--top-k", 8, "--run"
    spread, local = routelake_cli(*ingest, "spread", "--ray", address), routelake_cli(*ingest, "local")
    assert (spread.status, spread.out.replace("spread", "local"), "bad.json:1" in spread.err) == (1, local.out, True)
    ids = lake.run("local").request_ids()
    assert lake.run("spread").request_ids() == ids != []
    for one, other in zip(lake.run("spread").get_many(ids), lake.run("local").get_many(ids), strict=True):
        np.testing.assert_array_equal(one.experts, other.experts)


def test_compaction_survives_a_killed_worker_and_verify_agrees(job, lake, tmp_path):
    assert len(ray.nodes()) == 2
    run, before, planned = lake.run("a"), contents(lake), lake.run("a").compact(dry_run=True)

    def deadly(function, items):
        return tasks.on_ray(partial(die_once, str(tmp_path / "died"), function), items)

    assert run._compact(None, False, deadly) == planned
    assert cluster.compact(lake.run("b")) == planned
    lake.gc(grace=0)
    assert (tmp_path / "died").exists()
    assert contents(lake) == before
    assert cluster.verify(run) == run.verify()
    assert run.verify().ok
    lake._store.put(run.files()[0].removeprefix(lake.url + "/"), b"damage")
    assert cluster.verify(run) == run.verify()
    assert not run.verify().ok
    with pytest.raises(routelake.RouteLakeError):
        cluster.coactivation(run)


def test_scans_equal_the_macros(job, lake):
    a, b = lake.run("a"), lake.run("b")
    assert len(parts.split_requests(a._snapshot())) > 2
    with routelake.connect(lake) as connection:
        for table, macro in [
            (cluster.coactivation(a, phase="response"), "coactivation('a', phase := 'response')"),
            (cluster.coactivation(a, labels={"n": "2"}), "coactivation('a', labels := MAP {'n': '2'})"),
            (cluster.compare(a, b, per="request", layer=1), "compare_requests('a', 'b', layer := 1)"),
        ]:
            expected = connection.sql(f"FROM {macro} ORDER BY ALL").to_arrow_table().to_pylist()
            assert table.to_pylist() == [pytest.approx(row) for row in expected] != []
    with pytest.raises(routelake.InputError, match="no filter 'steps'"):
        cluster.coactivation(a, steps=1)


def test_a_run_is_a_dataset_with_a_row_for_each_request(job, lake):
    run = lake.run("a")
    found = {row["request_id"]: row for row in cluster.read_run(run, layers=[2]).take_all()}
    assert sorted(found) == run.request_ids()
    for routing in run.get_many(found, layers=[2]):
        row = found[routing.request_id]
        for name in ("token_ids", "experts", "valid", "sampled", "logprobs"):
            np.testing.assert_array_equal(row[name], getattr(routing, name), strict=True)
        assert (row["step"], json.loads(row["labels"])) == (routing.step, routing.labels)
    assert cluster.read_run(lake.create_run("empty", SHAPE)).count() == 0


def test_namesakes_in_two_lakes_are_refused_and_not_compared_with_themselves(tmp_path):
    runs = [routelake.Lake(tmp_path / name).create_run("run", routelake.ModelShape(2, 4, 2)) for name in "ab"]
    with pytest.raises(routelake.InputError, match="both named 'run'"):
        cluster.compare(*runs)


def test_a_scan_names_a_damaged_file(job, lake):
    [(key,)] = routelake.connect(lake).sql("SELECT max(file) FROM segments WHERE run = 'a' AND step = 1").fetchall()
    data = bytearray(lake._store.get(key))
    data[len(data) - 8 - int.from_bytes(data[-8:-4], "little") - 2] ^= 1  # in the last layer's last page
    lake._store.put(key, bytes(data))
    with pytest.raises(routelake.FormatError, match=f"{key} is damaged"):
        cluster.coactivation(lake.run("a"))
