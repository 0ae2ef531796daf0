import json
import logging
import re
import socket
import subprocess
import sys

import httpx
import pytest

from routelake.ingest import RoutingMiddleware
from routelake.ingest.http.proxy import Forwarder
from tests.ingest.http.servers import Engine, serve
from tests.ingest.samples import SMALL_OPTIONS, Sample

SECRET = {"authorization": "Bearer s3cret"}


@pytest.fixture
def engine():
    engine = Engine(json.dumps(Sample.make().sglang("a")).encode())
    with serve(engine.app) as engine.url:
        yield engine


@pytest.fixture
def client(engine, run):
    app = RoutingMiddleware(Forwarder(engine.url + "/v1/"), run=run)
    with serve(app) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


def test_the_command_listens_on_loopback_passes_the_authorisation_on_and_flushes_at_sigterm(engine, lake):
    command = "proxy", lake.url, "--upstream", engine.url, "--run", "r", "--port", "0", "--no-wait", *SMALL_OPTIONS
    with subprocess.Popen(
        [sys.executable, "-m", "routelake", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as proxy:
        try:
            url = re.match(r"Listening on (http://127\.0\.0\.1:\d+)", proxy.stdout.readline())[1]
            headers = SECRET | {"x-routelake-step": "3"}
            answer = httpx.post(f"{url}/generate?key=s3cret", headers=headers, json=[1], trust_env=False, timeout=60)
        finally:
            proxy.terminate()
        assert proxy.stdout.read() == ""
    assert answer.json()["meta_info"]["routed_experts"] == {"run": "r", "request_id": "a"}
    ((scope, body),) = engine.requests
    passed = dict(scope["headers"])
    assert (passed[b"authorization"], body, scope["query_string"]) == (b"Bearer s3cret", b"[1]", b"key=s3cret")
    assert b"x-routelake-step" not in passed and passed[b"accept-encoding"] == b"identity"
    Sample.make().check(lake.run("r").get("a"))


def test_another_route_is_passed_on_to_the_letter(engine, client):
    engine.status = 418
    answer = client.get("/v1/models/a%2Fb?x=%20")
    assert (answer.status_code, answer.content, answer.headers["x-engine"]) == (418, engine.body, "yes")
    scope = engine.requests[0][0]
    assert (scope["raw_path"], scope["query_string"]) == (b"/v1/models/a%2Fb", b"x=%20")


def test_a_stream_is_passed_on_as_it_comes(engine, client, caplog):
    with client.stream("POST", "/stream/generate") as answer:
        chunks = answer.iter_raw()
        assert next(chunks) == b"data: 1\n\n"
        engine.release.set()
        assert b"".join(chunks) == b"data: 2\n\n"
    assert "stream=false" in caplog.text


def test_a_caller_that_hangs_up_stops_the_engine(engine, client):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as caller:
        caller.sendall(b"POST /slow/generate HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}")
        assert engine.release.wait(30)
    assert engine.hung_up.wait(30)


def test_an_engine_that_is_down_gives_502_and_no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as silent:  # bound, so that the port stays ours, but not listening
        silent.bind(("127.0.0.1", 0))
        with serve(Forwarder(f"http://127.0.0.1:{silent.getsockname()[1]}")) as url:
            answer = httpx.post(f"{url}/generate", headers=SECRET, trust_env=False, timeout=60)
    assert answer.status_code == 502 and "did not answer" in answer.json()["error"]["message"]
    assert "did not answer" in caplog.text and "s3cret" not in caplog.text


@pytest.mark.parametrize("upstream", ["127.0.0.1:1", "http://me:s3cret@127.0.0.1:1", "http://127.0.0.1:port"])
def test_a_bad_upstream_is_refused_without_being_echoed(cli, upstream):
    result = cli("proxy", "--run", "r", "--upstream", upstream)
    assert result.status == 1 and "--upstream" in result.err and "s3cret" not in result.err
