"""A real SGLang with a host cache and no plugin, behind the proxy, with transformers as the judge."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import routelake
from routelake.ingest import RoutingMiddleware, read_shape
from routelake.ingest.http.proxy import Forwarder
from tests.capture.engines.sglang import live
from tests.ingest.http.servers import serve

pytestmark = [*live.LIVE, pytest.mark.live_full]

FLAGS = """--enable-return-routed-experts --max-total-tokens 256 --enable-hierarchical-cache --hicache-ratio 8
    --hicache-io-backend direct --hicache-mem-layout layer_first --hicache-write-policy write_through"""
ROUTED = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang")


@pytest.fixture(scope="module")
def model(folder):
    return live.save_model(folder / "model")


@pytest.fixture(scope="module")
def run(folder, model):
    return routelake.Lake(folder / "proxied").create_run("r", read_shape(str(folder / "model")))


@pytest.fixture(scope="module")
def client(folder, run):
    with (
        live.serve(folder, FLAGS, ROUTELAKE_LAKE="", ROUTELAKE_RUN="") as server,
        serve(RoutingMiddleware(Forwarder(str(server.http.base_url)), run=run, host_cache=True)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=300) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Native", "return_prompt_token_ids": True, "sampling_params": {"max_new_tokens": 5}}),
        ("/v1/completions", {"prompt": "Completions", "max_tokens": 5, "return_token_ids": True}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Talk"}], "max_tokens": 5, "return_cached_tokens_details": True}
            | {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
        ),
    ],
)
def test_a_stream_is_in_the_lake_when_it_ends(client, run, model, path, body):
    reply = client.post(path, json=body | ROUTED | {"stream": True}, headers={"x-routelake-request-id": path})
    assert reply.text.endswith("data: [DONE]\n\n") and "x-routelake-error" not in reply.headers
    routing = run.get(path)
    assert routing.complete and routing.sampled.any()
    live.assert_exact(model, routing, first=0 if path == "/generate" else int(routing.sampled.argmax()))


def test_no_row_from_the_host_cache_is_served_wrong(client, run, model):
    def generate(prompt, new=4):
        """As a stream, which keeps the engine's own rows."""
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": new, **live.ENDLESS}, "stream": True}
        return prompt, json.loads(client.post("/generate", json=body | ROUTED).text.split("data: ")[-2])

    prompts = live.draw_prompts(0, 24, length=64, stems=6)
    done = [generate(prompt) for prompt in prompts[:12]]
    done += [generate(prompts[11][:length]) for length in (64, 40)]  # their last token is recomputed, and swapped
    with ThreadPoolExecutor(6) as pool:
        done += pool.map(generate, prompts[12:], [20] * 12)

    totals = dict.fromkeys(["rows", "from the host", "wrong in replies", "missing in the lake"], 0)
    for prompt, reply in done:
        meta, routing = reply["meta_info"], run.get(reply["meta_info"]["id"])
        assert routing.token_ids.tolist() == prompt + reply["output_ids"]
        live.assert_exact(model, routing, missing_allowed=True)
        truth = np.stack(list(live.true_rows(model, routing.token_ids[:-1].tolist()).values()), 1)
        sent = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4").reshape(truth.shape)
        totals["rows"] += len(truth)
        totals["from the host"] += (meta["cached_tokens_details"] or {}).get("host", 0)
        totals["wrong in replies"] += int((np.sort(sent) != truth).any((1, 2)).sum())
        totals["missing in the lake"] += int((~routing.valid[:-1]).sum())
        assert routing.valid[len(prompt) : -1].all()
    print(totals)
    assert totals["wrong in replies"] > totals["from the host"] > 0
