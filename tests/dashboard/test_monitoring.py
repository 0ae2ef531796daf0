"""The alert rules and the Grafana board, with a real Prometheus that scrapes a dashboard."""

import json
import os
import re
import shutil
import socket
import subprocess
from importlib.resources import files

import httpx
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

import routelake
from tests.dashboard import troubled
from tests.dashboard.serving import serve
from tests.dashboard.test_server import get, records

PROMETHEUS = os.environ.get("ROUTELAKE_PROMETHEUS") or shutil.which("prometheus")
FOLDER = files("routelake.dashboard") / "static" / "monitoring"
RULES, BOARD = (FOLDER / "rules.yml").read_text(), json.loads((FOLDER / "grafana.json").read_text())

eventually = retry(stop=stop_after_delay(120), wait=wait_fixed(0.5), reraise=True)


def test_each_kind_of_alert_has_a_rule_and_each_gauge_that_is_named_exists(troubled_url):
    kinds = {row["kind"] for row in records(troubled_url, "alert_counts")}
    assert set(re.findall(r'kind="(\w+)"', RULES)) == kinds - {"missing_routing"}  # which goes by the tokens
    gauges = set(re.findall(r"^routelake_\w+", get(f"{troubled_url}/metrics").text, re.MULTILINE))
    assert set(re.findall(r"routelake_\w+", RULES + json.dumps(BOARD))) <= gauges
    assert get(f"{troubled_url}/static/monitoring/rules.yml").text == RULES


@pytest.fixture
def prometheus(tmp_path):
    """It evaluates the rules each second, and does not wait out their `for`."""
    if not PROMETHEUS:
        pytest.skip("the rules are not tested: there is no prometheus on PATH or in ROUTELAKE_PROMETHEUS")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with serve(troubled.write(str(tmp_path / "lake")), token="secret") as url:
        (tmp_path / "rules.yml").write_text(re.sub(r"for: \d+m", "for: 0m", RULES))
        scrape = {"job_name": "routelake", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
        config = {
            "global": {"scrape_interval": "3s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [scrape | {"authorization": {"credentials": "secret"}}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        command = [PROMETHEUS, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        with (
            subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as process,
            httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60) as client,
        ):
            try:
                yield lambda path, **values: client.get(path, params=values).raise_for_status().json()["data"]
            finally:
                process.terminate()


def test_the_rules_fire_for_what_is_wrong_and_each_panel_has_data(prometheus, tmp_path):
    @eventually
    def assert_firing(expected):
        alerts = prometheus("/alerts")["alerts"]
        assert {(each["labels"]["alertname"], each["labels"].get("run")) for each in alerts} == expected
        return alerts

    wrong = {"job": ["CollapsingLayer", "DeadExperts", "RisingMismatch"], "serving": ["CollapsingLayer", "DeadExperts"]}
    wrong |= {"agent": ["StuckRows", "Conflict", "SilentWriter", "UpkeepOverdue"], "job-trainer": ["CollapsingLayer"]}
    expected = {(f"Routelake{name}", run) for run, names in wrong.items() for name in names}
    for alert in assert_firing(expected):
        assert alert["annotations"]["dashboard"].endswith(f"/?page=health&run={alert['labels']['run']}")

    with routelake.Lake(tmp_path / "lake").run("job").writer() as writer:
        writer.append("again", range(9), troubled.even(8) * 0 - 1, step=0)
    assert_firing(expected | {("RoutelakeMissingRouting", "job"), ("RoutelakeStepsWentBack", "job")})
    assert {rule["health"] for group in prometheus("/rules")["groups"] for rule in group["rules"]} == {"ok"}
    for panel in BOARD["panels"]:
        assert prometheus("/query", query=panel["targets"][0]["expr"].replace("$run", "job"))["result"], panel["title"]
