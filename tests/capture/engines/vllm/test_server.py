"""`vllm serve` with the option, held to the routing that it also puts in its replies."""

import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import routelake
from tests.capture.engines.vllm.launch import ON_GPU, PYTHON, STAND_INS, serve, started
from tests.capture.engines.vllm.models import save_model

pytestmark = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_VLLM_PYTHON to start a vLLM")]

FLAGS = [
    *["--max-model-len", 512, "--max-num-seqs", 8, "--gpu-memory-utilization", 0.15],
    *["--served-model-name", "m", "--api-key", "secret", "--enable-return-routed-experts"],
    *(["--dtype", "bfloat16"] if ON_GPU else ["--dtype", "float32", "--enforce-eager"]),
]
MESSAGES = [{"role": "user", "content": "w7 w8 w9 w10"}]
SAMPLE = {"model": "m", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}


def option(folder, **more):
    return ["--additional-config", json.dumps({"routelake": {"lake": str(folder / "lake"), "run": "r", **more}})]


class Server:
    def __init__(self, process, client, folder):
        self.process, self.client, self.run = process, client, routelake.Lake(folder / "lake").run("r")

    def post(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()

    def stream(self, path, **body):
        lines = self.client.post(path, json=body | {"stream": True}).raise_for_status().text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def get(self, key):
        self.post("/routelake/flush")
        return self.run.get(key)

    def assert_holds(self, key, prompt, choice):
        routing, own = self.get(key), np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert routing.token_ids.tolist() == prompt + choice["token_ids"]
        assert routing.valid[:-1].all() and routing.finish_reason == choice["finish_reason"]
        np.testing.assert_array_equal(routing.experts[:-1], own[:, list(routing.layers)])
        return routing


@contextmanager
def running(folder, *flags):
    arguments = [*FLAGS, *option(folder, batch_age=600, branch=True), *flags]
    with (
        serve(save_model(folder / "model"), arguments, folder / "log") as (process, url),
        httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, timeout=120, trust_env=False) as client,
    ):
        try:
            yield Server(process, client, folder)
        finally:
            print((folder / "log").read_text()[-8000:])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("vllm")) as server:
        yield server


def test_a_chats_key_is_its_id_and_its_logprobs_are_stored(server):
    reply = server.post("/v1/chat/completions", **SAMPLE, messages=MESSAGES, logprobs=True, top_logprobs=2)
    [choice] = reply["choices"]
    routing = server.assert_holds(reply["id"], reply["prompt_token_ids"], choice)
    given = [token["logprob"] for token in choice["logprobs"]["content"]]
    np.testing.assert_array_equal(routing.logprobs[routing.sampled], np.float32(given))


@pytest.mark.parametrize("tags", [None, {"request_id": "ü/1", "step": 2, "group": "g", "labels": {"domain": "math"}}])
def test_each_choice_of_several_prompts_has_its_index_in_its_key(server, tags):
    reply = server.post("/v1/completions", **SAMPLE, prompt=[[5, 6, 7], [8, 9]], n=2, routelake=tags)
    assert len(reply["choices"]) == 4
    for choice in reply["choices"]:
        key = f"{tags['request_id'] if tags else reply['id']}#{choice['index']}"
        routing = server.assert_holds(key, choice["prompt_token_ids"], choice)
        assert (routing.step, routing.group, routing.labels) == ((2, "g", tags["labels"]) if tags else (None, None, {}))


def test_a_stream_and_the_responses_api_are_recorded(server):
    chunks = server.stream("/v1/completions", **SAMPLE, prompt=[5, 6, 7])
    routing = server.get(chunks[0]["id"])
    assert routing.token_ids.tolist() == [5, 6, 7, *(n for chunk in chunks for n in chunk["choices"][0]["token_ids"])]
    reply = server.post("/v1/responses", model="m", input="w7 w8", max_output_tokens=9)
    server.stream("/v1/responses", model="m", input="w7 w8", max_output_tokens=9, routelake={"request_id": "streamed"})
    response = server.get(reply["id"])
    assert (response.num_tokens, response.valid[:-1].all()) == (reply["usage"]["total_tokens"], True)
    assert routing.valid[:-1].all() and server.get("streamed").valid[:-1].all()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_changed_history_becomes_a_branch_and_its_key_is_in_a_header(server, streamed):
    tags = {"request_id": f"agent {streamed}", "attempt": 0}
    first = server.post("/v1/completions", **SAMPLE, prompt=[5, 6, 7], routelake=tags)["choices"][0]["token_ids"]
    prompt = [5, 6, 7, *first[:4], first[4] + 1, 9]
    reply = server.client.post(
        "/v1/completions", json=SAMPLE | {"prompt": prompt, "routelake": tags, "stream": streamed}
    )
    [key] = json.loads(reply.headers["x-routelake-keys"])
    parent, branch = server.get(tags["request_id"]), server.get(key)
    assert (branch.parent, branch.episode, branch.complete) == (parent.request_id, parent.request_id, True)
    assert branch.token_ids[:9].tolist() == prompt and branch.valid[:-1].all()
    assert np.flatnonzero(branch.sampled).tolist() == [3, 4, 5, 6, *range(9, 21)]
    if not streamed:
        server.assert_holds(key, prompt, reply.json()["choices"][0])


def test_a_client_that_hangs_up_leaves_an_aborted_request(server):
    body = SAMPLE | {"prompt": [5, 6], "max_tokens": 500, "stream": True, "routelake": {"request_id": "gone"}}
    with server.client.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_lines())
    deadline = time.monotonic() + 30
    while server.post("/routelake/flush") and "gone" not in server.run.request_ids() and time.monotonic() < deadline:
        time.sleep(0.1)
    routing = server.run.get("gone")
    assert routing.finish_reason == "abort" and routing.valid[:-1].all()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tags", "cause"), [({"stp": 1}, "has no 'stp'"), ({"step": -1}, "at least 0"), (3, "object")])
def test_bad_tags_are_refused_before_the_request_runs(server, tags, cause, stream):
    reply = server.client.post("/v1/completions", json=SAMPLE | {"prompt": [5], "routelake": tags, "stream": stream})
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_a_trainer_steers_it_over_http_with_the_servers_key(server):
    assert server.client.post("/routelake/suspend", headers={"Authorization": ""}).status_code == 401
    assert server.client.post("/routelake/policy_version", json={"version": "new"}).status_code == 400
    server.post("/routelake/policy_version", version=8)
    server.post("/routelake/suspend")
    skipped = server.post("/v1/completions", **SAMPLE, prompt=[11, 12])
    server.post("/routelake/resume")
    reply = server.post("/v1/completions", **SAMPLE, prompt=[13, 14], vllm_xargs={"routelake": '{"step": 6}'})
    routing = server.get(reply["id"])
    assert (set(routing.policy_version[:-1]), routing.step) == ({8}, 6) and skipped[
        "id"
    ] not in server.run.request_ids()


def test_the_counters_are_in_the_engines_metrics(server):
    server.post("/v1/completions", **SAMPLE, prompt=[5, 6])
    stats = server.post("/routelake/flush")
    lines = server.client.get("/metrics").text.splitlines()
    assert stats["requests"] == len(server.run.request_ids()) and stats["errors"] == stats["lost_requests"] == 0
    assert {f"routelake_rows_captured_total {stats['rows_captured']:.1f}", "routelake_spool_bytes 0.0"} <= set(lines)
    assert any(line.startswith("vllm:") for line in lines)


def test_a_stop_with_no_grace_and_no_flush_commits_every_reply(server):
    reply = server.post("/v1/completions", **SAMPLE, prompt=[5, 6], n=8)
    server.process.terminate()
    server.process.wait(60)
    routings = server.run.get_many([f"{reply['id']}#{index}" for index in range(8)], timeout=20)
    assert all(routing.valid[:-1].all() for routing in routings)


@pytest.mark.skipif(ON_GPU, reason="needs two devices, or a CPU")
@pytest.mark.parametrize("flags", [["--api-server-count", 1], ["--enable-expert-parallel"]], ids=["data", "expert"])
def test_each_engine_of_a_data_parallel_server_stores_its_own_requests(tmp_path, flags):
    flags = [*flags, "--worker-extension-cls", STAND_INS]
    with (
        running(tmp_path, "--data-parallel-size", 2, "--kv-cache-memory-bytes", 2**28, *flags) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        prompts = [list(range(5, 10 + 7 * number)) for number in range(12)]
        replies = pool.map(lambda prompt: server.post("/v1/completions", **SAMPLE, prompt=prompt), prompts)
        for prompt, reply in zip(prompts, list(replies), strict=True):
            server.assert_holds(reply["id"], prompt, reply["choices"][0])
        assert "routelake_requests_total 12.0" in server.client.get("/metrics").text
    with routelake.connect(tmp_path / "lake") as connection:
        assert connection.sql("SELECT count(DISTINCT writer) FROM segments").fetchall() == [(2,)]


@pytest.mark.parametrize(
    ("flags", "more", "cause"),
    [
        (["--pipeline-parallel-size", 2], {}, "cannot record vLLM with pipeline parallelism"),
        ([], {"lake": "/dev/null/lake"}, "/dev/null/lake"),
    ],
)
def test_what_cannot_be_recorded_stops_the_start_with_its_cause(tmp_path, flags, more, cause):
    model = save_model(tmp_path / "model", weights=False)
    flags = [*FLAGS[:6], "--enforce-eager", "--host", "127.0.0.1", *flags, *option(tmp_path, **more)]
    with started(["-m", "vllm.entrypoints.cli.main", "serve", model, *flags], tmp_path / "log") as process:
        assert process.wait(300) != 0
    assert cause in (tmp_path / "log").read_text().splitlines()[-1]
