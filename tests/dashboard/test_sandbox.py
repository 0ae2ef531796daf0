"""The SQL box reads the lake and nothing else, within its limits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import routelake
from routelake.dashboard.sandbox import Limits, Sandbox
from tests.query import granite

LIMITS = Limits(rows=50, memory_bytes=200 << 20, result_bytes=10_000)
ENDLESS = "SELECT count(*) FROM range(1_000_000_000_000) WHERE hash(range) = 0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandbox")
    (folder / "private.csv").write_text("name\nhunter2\n")
    with routelake.Lake(folder / "lake").create_run("r", granite.SHAPE).writer() as writer:
        granite.append(writer, granite.rollouts()[0])
    return folder


@pytest.fixture(scope="module")
def box(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HTTP_PROXY", "http://user:hunter2@127.0.0.1:1")
        box = Sandbox(str(folder / "lake"), LIMITS)
        yield box
        box.close()


def test_it_reads_every_part_of_the_lake(box):
    query = "SELECT (SELECT count(*) FROM routing WHERE layer = 0), (SELECT sum(tokens) FROM expert_totals('r'))"
    assert box.run(query).rows == [(granite.ROWS * 8, granite.ROWS * 8 * 24)]
    for written in ("{}", "-- by run\n{}", "/* by run */ ({})"):
        assert box.run(written.format("PIVOT runs ON run USING sum(requests) GROUP BY top_k")).rows == [(8, 1)]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM read_text('{folder}/private.csv')", "Permission Error"),
        ("FROM '{folder}/private.csv'", "Permission Error|does not exist"),
        ("FROM glob('{folder}/*')", "Permission Error"),
        ("FROM read_csv('routelake://../{folder}/private.csv')", "Permission Error|No files found"),
        ("SELECT getenv('AWS_SECRET_ACCESS_KEY')", "does not exist"),
        ("EXPLAIN ANALYZE COPY runs TO '{folder}/out.csv'", "Permission Error"),
        ("EXPLAIN ANALYZE SET enable_external_access = true", "locked"),
        ("COPY runs TO '{folder}/out.csv'", "read-only"),
        ("ATTACH '{folder}/out.db'", "read-only"),
        ("SET memory_limit = '100GB'", "read-only"),
        ("DROP VIEW runs", "read-only"),
        ("-- select\nCREATE TABLE made AS PIVOT runs ON run", "read-only"),
        ("EXPLAIN ANALYZE COPY runs TO 'routelake://out.csv'", "^a lake is read-only"),
        ("FROM enable_logging(storage = 'file', storage_path = '{folder}/log')", "locked"),
        ("SELECT 1; DROP VIEW runs", "one statement, not 2"),
        ("-- nothing", "one statement, not 0"),
    ],
)
def test_files_settings_and_writes_are_refused(box, folder, query, message):
    with pytest.raises(routelake.InputError, match=message):
        box.run(query.format(folder=folder))
    assert sorted(path.name for path in folder.iterdir()) == ["lake", "private.csv"]


def test_a_value_that_python_cannot_hold_is_explained(box):
    with pytest.raises(routelake.InputError, match="cast it to VARCHAR"):
        box.run("SELECT to_days(2_000_000_000)")


def test_settings_show_no_secret(box):
    assert box.run("SELECT name FROM duckdb_settings() WHERE value LIKE '%hunter2%'").rows == []


def test_a_result_is_cut_at_its_limits_and_says_so(box):
    endless, exact, wide = (
        box.run(query)
        for query in ("FROM range(10_000_000_000)", "FROM range(50)", "SELECT repeat('x', 3000) FROM range(9)")
    )
    assert [(len(each.rows), each.truncated) for each in (endless, exact, wide)] == [(50, True), (50, False), (3, True)]


def test_a_query_that_passes_a_limit_is_stopped_and_the_next_one_runs(box, monkeypatch):
    for hungry in ("SELECT len(list(range)) FROM range(200_000_000)", "SELECT repeat('x', 400_000_000)"):
        with pytest.raises(routelake.InputError, match="limit of 200 MiB"):
            box.run(hungry)
    with monkeypatch.context() as patch, pytest.raises(routelake.InputError, match=r"limit of 0\.3 s"):
        patch.setattr(box, "_limits", replace(LIMITS, seconds=0.3))
        box.run(ENDLESS)
    assert box.run("SELECT run FROM runs").rows == [("r",)]
    with pytest.raises(routelake.InputError, match="cancelled"):
        box.run(ENDLESS, cancelled=lambda: True)


def test_a_slow_query_does_not_hold_up_another(box):
    running, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(box.run, "SELECT sleep_ms(600_000)", lambda: running.set() or done.is_set())
        running.wait(60)
        assert box.run("SELECT 1").rows == [(1,)] and not slow.done()
        done.set()
        assert "cancelled" in str(slow.exception())
