"""A run that cannot be read costs the dashboard only that run, and every page says so."""

import shutil

import httpx
import pytest

import routelake
from tests.dashboard.serving import serve
from tests.dashboard.test_server import chart, get
from tests.query import faults


@pytest.fixture(autouse=True)
def nothing_read_ahead(monkeypatch):
    """Or the server might have read a file before the test damages it."""
    monkeypatch.setattr("routelake.dashboard.app._Api._open_runs", lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "compacted", "cause"),
    [
        (faults.upgrade, False, "999"),
        (faults.flip_entries, True, "is damaged"),
        (faults.cut_files, False, "is damaged"),
    ],
)
def test_the_other_runs_are_served_with_a_warning_until_it_is_mended(tmp_path, monkeypatch, fault, compacted, cause):
    monkeypatch.setattr("routelake.dashboard.live.LiveLake.look.__defaults__", (0,))
    lake = routelake.Lake(folder := tmp_path / "lake")
    for name in ("bad", "healthy"):
        faults.write(lake, name, compacted)
    shutil.copytree(folder, tmp_path / "backup")
    with serve(folder) as url:
        assert len(get(f"{url}/api/lake").json()["runs"]) == 2
        fault(lake, folder)
        metrics = get(f"{url}/metrics").text
        for line in ('requests{run="healthy"} 2', 'unreadable{run="bad"} 1', 'unreadable{run="healthy"} 0'):
            assert line in metrics
        alerts = chart(url, "alerts").json()
        assert {row[0] for row in alerts["rows"]} == {"healthy"}
        assert cause in (alerts["unreadable"] | get(f"{url}/api/lake").json()["unreadable"])["bad"]
        named = chart(url, "alerts", run="bad")
        assert named.status_code == 503 and cause in named.json()["error"]
        shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
        assert 'unreadable{run="bad"} 0' in get(f"{url}/metrics").text


def test_a_run_that_is_deleted_between_two_looks_just_goes(tmp_path):
    lake = routelake.Lake(tmp_path)
    for name in ("bad", "healthy"):
        faults.write(lake, name)
    with serve(tmp_path) as url:
        assert len(get(f"{url}/api/lake").json()["runs"]) == 2
        faults.delete(lake, tmp_path)
        alerts = chart(url, "alerts").json()
        assert {row[0] for row in alerts["rows"]} == {"healthy"} and not alerts["unreadable"]


def test_the_sql_box_passes_on_the_warning(tmp_path):
    lake = routelake.Lake(tmp_path)
    for name in ("bad", "healthy"):
        faults.write(lake, name)
    faults.flip_commit(lake, tmp_path)
    with serve(tmp_path) as url, httpx.Client(trust_env=False, timeout=60) as client:
        answer = client.post(f"{url}/api/sql", content="SELECT run FROM runs").json()
        assert answer["rows"] == [["healthy"]] and "run 'bad' is left out" in answer["warnings"][0]
        assert "is damaged" in client.post(f"{url}/api/sql", content="FROM tokens WHERE run = 'bad'").json()["error"]
