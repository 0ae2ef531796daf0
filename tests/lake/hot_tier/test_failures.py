"""A tier that is damaged, full, evicting, restarted, hung or gone. Each is brought about for real."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import routelake
from routelake import IncompleteError, ModelShape, NotFoundError, StorageError
from routelake.capture import WriterProcess
from routelake.lake.store import hot_client
from tests.lake.common import SHAPE, rows, tokens
from tests.lake.hot_tier.common import answer, append, client_of, keys_of, num_offered, records_of, until
from tests.mooncake_server import Master

WIDE = ModelShape(num_layers=48, num_experts=8, top_k=8)


@pytest.fixture
def own_master():
    with Master("--default_kv_lease_ttl=200") as master:
        yield master


def new_run(tmp_path, url, shape=SHAPE):
    return routelake.Lake(tmp_path / "lake", hot_tier=url).create_run("run", shape)


def assert_stored(run, written):
    for routing in run.get_many(written):
        np.testing.assert_array_equal(routing.experts[:-1], written[routing.request_id])


@pytest.mark.parametrize("part", ["record", "index"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "another's"])
def test_damage_in_the_tier_is_never_served(run, writer, part, damage, caplog):
    written = {"a": append(writer, "a"), "b": append(writer, "b", seed=1)}
    key, other = (records_of(run, name)[0] if part == "record" else keys_of(run).index(name) for name in "ab")
    data, others = client_of(run).get([key, other])
    flipped = data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]
    assert client_of(run).replace({key: {"flipped": flipped, "cut": data[:-8], "another's": others}[damage]})
    assert answer(run, "a") is NotFoundError
    writer.flush()
    assert_stored(run, written)
    assert ("fails its checksum" in caplog.text) == (part == "record")


def test_a_tier_that_is_full_refuses_and_then_evicts_and_the_lake_has_it_all(own_master, tmp_path):
    run, written = new_run(tmp_path, f"{own_master.url}?memory_mib=16", WIDE), {}
    with run.writer(batch_age=3600, batch_bytes=1 << 40, max_bytes=1 << 40) as writer:
        written["first"] = append(writer, "first", 4000)
        [first] = records_of(run, "first")
        written["too large"] = np.tile(written["first"], (11, 1, 1))
        writer.append("too large", tokens(len(written["too large"]) + 1), written["too large"])
        until(lambda: writer.stats.hot_misses == 1)

        def has_evicted():
            name = str(len(written))
            written[name] = append(writer, name, 4000, seed=len(written) % 2)
            return len(written) % 20 == 0 and client_of(run).has([first]) == [False]

        until(has_evicted)
        assert answer(run, "first") is answer(run, "too large") is NotFoundError
    assert_stored(run, written)


def test_a_tier_that_is_restarted_is_empty_and_is_then_used_again(own_master, tmp_path):
    run = new_run(tmp_path, own_master.url)
    with run.writer(batch_age=3600) as writer:
        written = {"before": append(writer, "before")}
        assert_stored(run, written)
        own_master.kill()
        written["during"] = append(writer, "during", seed=1)
        assert (writer.stats.hot_misses, answer(run, "before")) == (1, NotFoundError)
        own_master.start()

        def is_served():
            name = str(len(written))
            written[name] = append(writer, name, seed=len(written))
            return answer(run, name) is not NotFoundError

        until(is_served)
        assert answer(run, "before") is NotFoundError
    assert_stored(run, written)


def test_with_the_tier_gone_from_the_start_all_works_on_the_lake_until_it_comes(own_master, tmp_path, caplog):
    own_master.kill()
    lake = routelake.Lake(tmp_path / "lake", hot_tier=own_master.url)
    run = lake.create_run("run", SHAPE)
    with run.writer(batch_age=3600) as writer:
        written = {"a": append(writer, "a"), "b": append(writer, "b")}
        writer.flush()
        assert_stored(run, written)
        assert (run.delete(["b"]), writer.stats.hot_misses) == (1, 2)
        assert "is not used until it answers" in caplog.text and "refused" in caplog.text
        with pytest.raises(StorageError, match=r"cannot clear the hot tier .* refused"):
            lake.clear_hot_tier()
        own_master.start()
        until(lambda: hot_client.hot_client(own_master.url, for_writing=True).connect())
        append(writer, "c")
        assert run.get("c", timeout=60).complete


def test_a_tier_that_hangs_holds_up_no_append_and_no_flush_and_reads_go_to_the_lake(own_master, tmp_path, monkeypatch):
    monkeypatch.setattr(hot_client, "CALL_SECONDS", 1.0)
    run = new_run(tmp_path, own_master.url)
    with run.writer(max_bytes=1 << 20) as writer:
        written = {"before": append(writer, "before")}
        assert client_of(run).connect()
        writing = hot_client.hot_client(own_master.url, for_writing=True)
        writing._process._socket.settimeout(None)  # so that an append which waited for the tier would never end
        own_master.process.send_signal(signal.SIGSTOP)
        for number in range(50):
            written[str(number)] = rows(5, seed=number)
            writer.append(str(number), tokens(6), written[str(number)])
        writer.flush()
        assert writer.stats.hot_puts == 1 < writer.stats.hot_misses and num_offered(writer) < 51
        assert_stored(run, written)
        assert "timed out" in client_of(run).trouble


def test_what_a_killed_writer_never_committed_goes_with_it(own_master, tmp_path):
    run = new_run(tmp_path, own_master.url)
    writer = WriterProcess(run, batch_age=3600)
    written = {"committed": append(writer, "committed")}
    writer.flush()
    append(writer, "lost")
    assert run.get("lost").complete
    os.kill(writer.pid, signal.SIGKILL)
    until(lambda: answer(run, "lost") is NotFoundError)
    assert_stored(run, written)
    with pytest.raises((NotFoundError, IncompleteError)):
        run.get("lost", timeout=0.05)


def test_a_client_that_dies_costs_only_misses(own_master, tmp_path):
    run = new_run(tmp_path, own_master.url)
    with run.writer() as writer:
        written = {"a": append(writer, "a")}
        writer.flush()
        hot_client.hot_client(own_master.url, for_writing=True)._process._child.kill()
        written["b"] = append(writer, "b", seed=1)
    assert_stored(run, written)


def test_the_protocol_and_the_devices_reach_mooncake(own_master, tmp_path):
    """There is no RDMA device here, so this goes as far as Mooncake's looking for the ones that are named."""
    script = "import routelake, sys; routelake.Lake(sys.argv[1], hot_tier=sys.argv[2]).clear_hot_tier()"
    url = f"{own_master.url}?protocol=rdma&device=absent_0,absent_1"
    command = ["env", "MC_LOG_LEVEL=INFO", sys.executable, "-c", script, tmp_path, url]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    assert "absent_0,absent_1" in log and "setup for rdma failed" in log
