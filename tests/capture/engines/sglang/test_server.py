"""One real server, with overlap scheduling, chunked prefill, a host cache, and so little KV memory that it retracts."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families

from routelake.capture.engines.serving.metrics import METRICS
from tests.capture.engines.sglang.live import (
    ADMIN,
    ENDLESS,
    LIVE,
    assert_exact,
    draw_prompts,
    save_model,
    serve,
    stream,
    true_rows,
)

pytestmark = LIVE

FLAGS = """--chunked-prefill-size 32 --max-total-tokens 512 --schedule-conservativeness 0.01 --max-running-requests 8
    --enable-return-routed-experts --enable-metrics
    --enable-hierarchical-cache --hicache-ratio 8 --hicache-io-backend direct --hicache-mem-layout layer_first
    --hicache-write-policy write_through"""
OPENAI = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 5},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 5},
}
ROUTES = OPENAI | {"/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 5}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang")


@pytest.fixture(scope="module")
def model(folder):
    return save_model(folder / "model")


@pytest.fixture(scope="module")
def next_model(folder):
    return save_model(folder / "next", seed=1)


@pytest.fixture(scope="module")
def server(folder, model):
    with serve(folder, FLAGS, LATE_COPIES="3", ROUTELAKE_OPTIONS='{"batch_age": 600, "branch": true}') as server:
        yield server


def test_the_warm_up_and_health_checks_are_not_stored(server):
    assert server.http.get("/health_generate").is_success
    assert server.flush()["requests"] == 0


def test_chunked_prefill_and_prefix_hits(server, model):
    prompts = draw_prompts(1, 8, length=70, stems=2)
    replies = server.generate_all(prompts, return_routed_experts=True, return_logprob=True)
    stored = server.check(model, prompts, replies)
    assert sum(reply["meta_info"]["cached_tokens"] for reply in replies) >= 6 * 64
    for prompt, reply, routing in zip(prompts, replies, stored, strict=True):
        assert routing.sampled.argmax() == len(prompt)
        sent = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert np.allclose(routing.logprobs[len(prompt) :], sent)
    assert "routed_experts" not in server.generate(prompts[0])["meta_info"]


def test_retracted_requests_are_whole(server, model):
    prompts = draw_prompts(2, 8, length=40)
    replies = server.generate_all(prompts, 50)  # SGLang's own rows are wrong for KV from the host cache
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies)
    server.check(model, prompts, replies)


def test_rows_come_back_from_the_host_cache(server, model):
    prompts = draw_prompts(3, 8, length=100) * 2
    replies = [server.generate(prompt, 2) for prompt in prompts]
    assert sum((reply["meta_info"]["cached_tokens_details"] or {}).get("host", 0) for reply in replies) > 400
    server.check(model, prompts, replies)


def test_a_stop_string_ends_what_is_stored(server, model):
    [prompt] = draw_prompts(4, 1)
    text = server.generate(prompt, 20, {"temperature": 0})["text"]
    reply = server.generate(prompt, 20, {"temperature": 0, "stop": text[5:7]})
    assert len(reply["output_ids"]) < 20, (text, reply)
    assert server.check(model, [prompt], [reply])[0].finish_reason == "stop"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_tags_name_and_describe_a_request(server, model, path, streamed):
    tags = {"request_id": f"{path} {streamed}", "step": 3, "group": 7, "labels": {"domain": "é"}}
    reply = server.http.post(path, json=ROUTES[path] | {"model": "m", "stream": streamed, "routelake": tags})
    assert reply.is_success and "error" not in reply.text.replace('"error":null', ""), reply.text
    server.flush()
    routing = server.run.get(tags["request_id"])
    assert (routing.step, routing.group, routing.labels, routing.sampled.argmax()) == (3, "7", {"domain": "é"}, 5)
    assert_exact(model, routing)


@pytest.mark.parametrize("path", OPENAI)
def test_without_tags_the_key_is_the_id_of_the_reply(server, model, path):
    key = server.http.post(path, json=OPENAI[path] | {"model": "m"}).json()["id"]
    server.flush()
    assert_exact(model, server.run.get(key))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_bad_tags_get_a_400_and_nothing_runs(server, path, streamed):
    before = server.flush()["requests"]
    reply = server.http.post(path, json=ROUTES[path] | {"model": "m", "stream": streamed, "routelake": {"step": "x"}})
    assert reply.status_code == 400 and "step" in reply.text
    assert server.flush()["requests"] == before


@pytest.mark.parametrize("tags", [None, {"request_id": "family"}])
def test_each_choice_has_its_index_in_its_key(server, folder, model, tags):
    before = server.flush()["requests"]
    body = {"model": "m", "prompt": ["Hello", "World"], "n": 3, "max_tokens": 8, "ignore_eos": True, "routelake": tags}
    reply = server.http.post("/v1/completions", json=body).json()
    assert server.flush()["requests"] == before + 6
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    for choice in reply["choices"]:
        routing = server.run.get(f"{'family' if tags else reply['id']}#{choice['index']}")
        text = tokenizer.decode(routing.token_ids.tolist(), skip_special_tokens=True)
        assert text == body["prompt"][choice["index"] // 3] + choice["text"]
        assert_exact(model, routing)


def test_turns_join_into_one_request(server, model):
    [prompt] = draw_prompts(5, 1)
    tokens = prompt + server.generate(prompt, routelake={"request_id": "agent", "final": False})["output_ids"]
    tags = {"request_id": "agent", "start": len(tokens) - 1, "labels": {"turn": "2"}}
    tokens += [9, 9, 9]
    tokens += server.generate(tokens, sampling={"custom_params": {"routelake": tags}})["output_ids"]
    server.flush()
    assert server.run.get("agent").token_ids.tolist() == tokens
    assert_exact(model, server.run.get("agent"))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_changed_history_becomes_a_branch(server, model, streamed):
    [prompt], tags = draw_prompts(14, 1), {"request_id": f"forgetful {streamed}", "attempt": 0}
    first = server.generate(prompt, routelake=tags)
    assert first["meta_info"]["routelake_key"] == tags["request_id"]
    changed = [*prompt, *first["output_ids"][:2], 2, 9]
    body = {"input_ids": changed, "sampling_params": {"max_new_tokens": 4, **ENDLESS}, "stream": streamed}
    [key] = json.loads(server.http.post("/generate", json=body | {"routelake": tags}).headers["x-routelake-keys"])
    server.flush()
    branch = server.run.get(key)
    assert (branch.parent, branch.complete, branch.token_ids[:-4].tolist()) == (tags["request_id"], True, changed)
    assert_exact(model, branch)
    assert server.generate([*branch.token_ids.tolist(), 9], routelake=tags)["meta_info"]["routelake_key"] == key


def test_a_refused_request_is_not_stored_and_its_id_stays_free(server):
    before, tags = server.flush()["requests"], {"request_id": "refused"}
    too_long = {"input_ids": [5] * 600, "routelake": tags}
    for body in (too_long, {"input_ids": [5, 6], "routelake": tags | {"start": 3}}):
        assert server.http.post("/generate", json=body).status_code == 400
    assert "error" in server.http.post("/generate", json=too_long | {"stream": True}).text
    assert server.flush()["requests"] == before
    assert server.generate([5, 6], routelake=tags)["meta_info"]["routelake_key"] == "refused"


@pytest.mark.parametrize("retracted", [False, True])
def test_aborted_requests_hold_what_their_callers_got(server, model, retracted):
    prompts = draw_prompts(6, 10, length=10)  # two more than may run
    running = stream(server, prompts[0], 200)
    next(running)
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(server.generate, prompts[1:], 200)
        next(each for each in running if len(each["output_ids"]) > 25)
        if retracted:
            server.admin("/pause_generation", mode="retract")
        server.admin("/abort_request", abort_all=True)
        if retracted:
            server.admin("/continue_generation", torch_empty_cache=False)
        replies = [list(running)[-1], *others.result()]
    server.flush()
    assert {bool(reply["output_ids"]) for reply in replies} == {True, False}
    for prompt, reply in zip(prompts, replies, strict=True):
        routing = server.run.get(reply["meta_info"]["id"])
        assert (routing.token_ids.tolist(), routing.finish_reason) == (prompt + reply["output_ids"], "abort")
        assert_exact(model, routing, missing_allowed=not reply["output_ids"])


def test_a_flushed_cache_and_released_memory_leave_no_old_rows(server, model):
    for seed, calls in enumerate((["/flush_cache"], ["/release_memory_occupation", "/resume_memory_occupation"])):
        for path in calls:
            server.admin(path)
        prompts = draw_prompts(7 + seed, 3)
        server.check(model, prompts, server.generate_all(prompts))


def test_nothing_is_stored_while_suspended(server, model):
    [prompt] = draw_prompts(9, 1)
    server.admin("/routelake/suspend")
    unseen = server.generate(prompt)["meta_info"]["id"]
    server.admin("/routelake/resume")
    key = server.generate(prompt)["meta_info"]["id"]
    server.flush()
    assert unseen not in server.run.request_ids()
    routing = server.run.get(key)
    assert not routing.valid[: len(prompt) - 1].any()  # the cache served what was computed meanwhile
    assert_exact(model, routing, first=len(prompt))
    assert "no recorded step wrote their KV slots" in server.log


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_rows_keep_the_weights_that_sampled_them(server, folder, model, next_model, mode):
    def load(name, version, flush):
        server.admin(
            "/update_weights_from_disk", model_path=str(folder / name), weight_version=version, flush_cache=flush
        )

    load("model", "1", True)
    [prompt] = draw_prompts(10, 1)
    running = stream(server, prompt, 80)
    next(running)
    server.admin("/pause_generation", mode=mode)
    load("next", "2", mode == "retract")
    server.admin("/continue_generation", torch_empty_cache=False)
    keys = [list(running)[-1]["meta_info"]["id"], server.generate(prompt)["meta_info"]["id"]]
    server.flush()
    load("model", "default", True)

    first, again = server.run.get_many(keys)
    for routing in (first, again) if mode == "in_place" else (first,):
        tokens, versions = routing.token_ids.tolist(), routing.policy_version[:-1].tolist()
        old = versions.index(2)
        assert versions == [1] * old + [2] * (len(versions) - old)
        assert old == len(prompt) - 1 if routing is again else old >= len(prompt)
        assert_exact(model, routing, stop=old)
        if mode == "retract":
            assert_exact(next_model, routing, first=old)
        else:  # the new weights go on from the old ones' KV
            cache = transformers.DynamicCache()
            true_rows(model, tokens[:old], cache)
            later = true_rows(next_model, tokens[old : old + 1 if routing is again else -1], cache)
            for layer, rows in later.items():
                assert np.array_equal(np.sort(routing.experts[old : old + len(rows), layer]), rows)


def test_a_trainer_can_set_the_version(server):
    server.admin("/routelake/policy_version", version=12)
    key = server.generate(draw_prompts(11, 1)[0])["meta_info"]["id"]
    server.flush()
    assert set(server.run.get(key).policy_version[-6:-1]) == {12}
    for body in ({"version": -1}, {"version": "x"}, {}):
        assert server.http.post("/routelake/policy_version", json=body, headers=ADMIN).status_code == 400


def test_control_needs_the_admin_key(server):
    assert server.http.get("/routelake/stats").status_code == 401
    for action in ("policy_version", "suspend", "resume", "flush"):
        assert server.http.post(f"/routelake/{action}", json={"version": 1}).status_code == 401


def test_the_metrics_page_has_our_figures(server):
    server.flush()
    stats = server.http.get("/routelake/stats", headers=ADMIN).json()
    expected = {f"routelake_{name}": stats[name] for name in METRICS}
    for _ in range(40):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        if (shown := {each.name: each.samples[0].value for each in families if each.name in expected}) == expected:
            break
        time.sleep(0.5)
    assert shown == expected and stats["rows_captured"]


def test_generation_goes_on_while_a_flush_waits(server, folder, model):
    """The writer is stopped, as by a store that does not answer."""
    [writer] = [
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if (each.info["environ"] or {}).get("ROUTELAKE_LAKE") == str(folder / "lake")
        and "writer_server" in " ".join(each.info["cmdline"])
    ]
    prompts = draw_prompts(12, 2)
    os.kill(writer.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            replies = [server.generate(prompts[0])]
            flush = pool.submit(server.flush)
            replies.append(server.generate(prompts[1], 40))
            assert server.http.get("/routelake/stats", headers=ADMIN).is_success
            assert not flush.done()
        finally:
            os.kill(writer.pid, signal.SIGCONT)
    flush.result()
    server.check(model, prompts, replies)


def test_an_orderly_stop_commits_what_has_finished(server, model):
    key = server.generate(draw_prompts(13, 1)[0])["meta_info"]["id"]
    server.process.terminate()
    server.process.wait(120)
    assert_exact(model, server.run.get(key))
    assert "routelake failed" not in server.log
