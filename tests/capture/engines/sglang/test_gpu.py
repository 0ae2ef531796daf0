"""Real servers on a GPU. Each runs all the tests in turn, and `-k` picks one. `-s` shows what was compared.

Two judges see every row. SGLang's own capture must be equal, but it reads the same buffer, and some servers lack it.
So transformers also checks that each stored expert is among the best, within the error of bfloat16.
"""

import contextlib
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.capture.engines.sglang.live import GPU_PYTHON, draw_prompts, own_rows, save_model, serve, stream

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.live,
    pytest.mark.skipif(not GPU_PYTHON, reason="set ROUTELAKE_SGLANG_GPU_PYTHON to a Python with SGLang's GPU build"),
]

SIZES = {"hidden_size": 256, "head_dim": 128, "num_hidden_layers": 4, "initializer_range": 0.05}
SIZES |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 128, "norm_topk_prob": True}
GLM = {"n_routed_experts": 128, "n_group": 1, "intermediate_size": 128}  # its first layer is dense
TOLERANCE = 1.5  # in the router's logits. bfloat16 moves them by a few tenths, and another token's row is about 10 off

COMMON = """--chunked-prefill-size 256 --max-total-tokens 4096 --max-running-requests 32
    --schedule-conservativeness 0.01 --decode-log-interval 3
    --cuda-graph-bs-decode 1 4 16 24 --cuda-graph-bs-prefill 16 64 192"""
OWN = "--enable-return-routed-experts"
HOST_CACHE = """--enable-hierarchical-cache --hicache-ratio 8 --hicache-write-policy write_through"""
DRAFTS = "--speculative-algorithm STANDALONE --speculative-draft-model-path {folder}/draft --speculative-num-steps 3"
SERVERS = {
    "graphs": OWN,
    "eager": f"{OWN} --disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-overlap-schedule",
    "host_cache": f"{HOST_CACHE} --page-size 16 --enable-mixed-chunk",
    "shared_expert": f"{OWN} --enforce-shared-experts-fusion",
    "draft_chains": f"{OWN} {DRAFTS} --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
    "draft_trees": f"{DRAFTS} --speculative-eagle-topk 4 --speculative-num-draft-tokens 8",
}


def save_draft(folder, model):
    """The model without its experts, which guesses some of its tokens."""
    draft = save_model(folder / "draft", "qwen3", **SIZES, intermediate_size=128)
    for layer in draft.model.layers:
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    draft.load_state_dict(model.state_dict(), strict=False)
    draft.save_pretrained(folder / "draft")


def shortfalls(model, routings, shift=0):
    """For each row, how far its worst expert is below the k-th best. Every layer goes on with the stored experts."""

    def padded(arrays):
        return pad_sequence([torch.tensor(each.astype(np.int64)) for each in arrays], batch_first=True).to(model.device)

    def force(gate, experts, inputs):
        logits, ids = inputs[0] @ gate.weight.T, stored[:, len(worst)]
        chosen = logits.gather(1, ids)
        worst.append(logits.topk(ids.shape[1]).values[:, -1] - chosen.amin(1))
        weights = chosen.sigmoid() if model.config.model_type == "glm4_moe" else chosen.softmax(1)
        return inputs[0], ids, weights / weights.sum(1, keepdim=True)

    stored, worst = padded(np.roll(each.experts[:-1], shift, 0) for each in routings).flatten(0, 1), []
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for mlp in (model.model.layers[number].mlp for number in routings[0].layers):
            hooks.enter_context(mlp.experts.register_forward_pre_hook(partial(force, mlp.gate)))
        model(padded(each.token_ids[:-1] for each in routings), use_cache=False)
    gaps = torch.stack(worst).amax(0).view(len(routings), -1).cpu().numpy()
    return [row[: len(each.valid) - 1] for row, each in zip(gaps, routings, strict=True)]


class Judge:
    def __init__(self, server, model, flags):
        self.server, self.model, self.flags = server, model, flags
        self.asking = {"return_routed_experts": OWN in flags}

    def run(self, prompts, new, **body):
        return self.check(prompts, self.server.generate_all(prompts, new, **self.asking, **body))

    def check(self, prompts, replies, keys=None, flush=True):
        """After a retraction SGLang sends the recomputed rows, in which near ties may have flipped."""
        if flush:
            self.server.flush()
        stored = self.server.run.get_many(keys or [reply["meta_info"]["id"] for reply in replies])
        seen, worst = Counter(), 0
        judged = [gaps for at in range(0, len(stored), 50) for gaps in shortfalls(self.model, stored[at : at + 50])]
        for prompt, reply, routing, gaps in zip(prompts, replies, stored, judged, strict=True):
            meta = reply["meta_info"]
            assert routing.token_ids.tolist() == prompt + reply["output_ids"]
            worst = max(worst, gaps.max())
            seen.update(rows=len(gaps), missing=int((~routing.valid[:-1]).sum()), wrong=int((gaps > TOLERANCE).sum()))
            seen.update(cached=meta.get("cached_tokens", 0), retractions=meta.get("num_retractions", 0))
            seen.update(accepted_drafts=meta.get("spec_num_correct_drafts", 0))
            seen.update(from_host=(meta.get("cached_tokens_details") or {}).get("host", 0))
            if meta.get("routed_experts"):
                own, ours = own_rows(reply, routing), routing.experts[:-1]
                since = -1 if meta["num_retractions"] else 0
                seen.update(own=len(own[since:]), unlike_own=int((own != ours)[since:].any((1, 2)).sum()))
                flipped = (np.sort(own) != np.sort(ours))[:since].any(2)
                seen.update(recomputed=len(flipped), flipped_rows=int(flipped.any(1).sum()))
        print(f"\n{dict(+seen)}, largest shortfall {worst:.2f}")
        assert seen["missing"] == seen["wrong"] == seen["unlike_own"] == 0, dict(seen)
        return seen


@pytest.fixture(scope="module", params=SERVERS)
def judge(request, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp(request.param), SERVERS[request.param]
    family, sizes = ("glm4_moe", SIZES | GLM) if request.param == "shared_expert" else ("qwen3_moe", SIZES)
    model = save_model(folder / "model", family, **sizes)
    if DRAFTS in flags:
        save_draft(folder, model)
    given = f"{COMMON} {flags.format(folder=folder)}"
    with serve(folder, given, gpu=True, ROUTELAKE_OPTIONS='{"batch_age": 600}') as server:
        yield Judge(server, model.to("cuda" if torch.cuda.is_available() else "cpu"), flags)


def test_chunked_prefill_and_prefix_hits(judge):
    seen = judge.run(draw_prompts(1, 12, length=600, stems=3), 20, return_logprob=True)
    assert seen["cached"] > 4000
    assert (seen["own"] > 4000) == (OWN in judge.flags)


def test_the_judge_sees_rows_that_are_one_position_off(judge):
    key = judge.server.generate(draw_prompts(2, 1, length=100)[0])["meta_info"]["id"]
    judge.server.flush()
    [gaps] = shortfalls(judge.model, [judge.server.run.get(key)], shift=1)
    assert (gaps > TOLERANCE).mean() > 0.9


def test_batches_of_every_size_in_kv_slots_that_are_reused_at_once(judge):
    """Requests end in nearly every step, and others take their place. The largest batches fit no graph."""
    server, draw = judge.server, np.random.default_rng(3)
    prompts = [prompt[: draw.integers(3, 100)] for prompt in draw_prompts(3, 400, length=100, stems=300)]
    lengths = draw.integers(1, 40, len(prompts)).tolist()
    with ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(lambda prompt, new: server.generate(prompt, new, **judge.asking), prompts, lengths))
    assert judge.check(prompts, replies)["rows"] > 4 * 4096
    for phase in ("Prefill", "Decode"):
        graphs = set(re.findall(rf"{phase} batch.*cuda graph: (\w+)", server.log))
        assert graphs == ({"False"} if "--disable-decode-cuda-graph" in judge.flags else {"True", "False"})


def test_requests_that_stop_while_their_next_step_runs(judge):
    prompts = draw_prompts(4, 48, length=30)
    replies = judge.server.generate_all(prompts, 60, sampling={"stop_token_ids": [5, 6, 7, 8]}, **judge.asking)
    assert sum(reply["meta_info"]["finish_reason"]["type"] == "stop" for reply in replies) > 24
    judge.check(prompts, replies)


def test_greedy_replies_in_which_drafts_are_accepted(judge):
    seen = judge.run(draw_prompts(11, 20, length=30), 60, sampling={"temperature": 0})
    assert (seen["accepted_drafts"] > 100) == (DRAFTS in judge.flags)


def test_several_choices(judge):
    [prompt] = draw_prompts(5, 1, length=300)
    replies = judge.server.generate(prompt, 30, {"n": 7}, routelake={"request_id": "family"}, **judge.asking)
    assert judge.check([prompt] * 7, replies, [f"family#{at}" for at in range(7)])["cached"] > 6 * 280


def test_retracted_requests_are_whole(judge):
    prompts = [[3 + at, *prompt] for at, prompt in enumerate(draw_prompts(6, 24, length=100))]
    judge.server.admin("/flush_cache?timeout=30")
    assert judge.run(prompts, 150)["retractions"]


def test_prompts_that_return_after_their_eviction(judge):
    prompts = draw_prompts(7, 12, length=500)
    judge.run(prompts, 2)
    assert (judge.run(prompts, 2)["from_host"] > 1000) == (HOST_CACHE in judge.flags)


def test_aborted_requests_hold_what_their_callers_got(judge):
    server, prompts = judge.server, draw_prompts(8, 6, length=10)
    running = [stream(server, prompt, 500) for prompt in prompts]
    for each in running:
        next(each)
    time.sleep(0.2)
    server.admin("/abort_request", abort_all=True)
    replies = [list(each)[-1] for each in running]
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}
    judge.check(prompts, replies)


def test_a_version_begins_in_the_middle_of_a_reply(judge):
    server, [prompt] = judge.server, draw_prompts(9, 1)
    server.admin("/flush_cache?timeout=30")
    server.admin("/routelake/policy_version", version=1)
    running = stream(server, prompt, 100)
    next(running)
    server.admin("/routelake/policy_version", version=2)
    reply = list(running)[-1]
    judge.check([prompt], [reply])
    versions = server.run.get(reply["meta_info"]["id"]).policy_version[:-1].tolist()
    old = versions.index(2)
    assert old >= len(prompt) and versions == [1] * old + [2] * (len(versions) - old)


def test_an_orderly_stop_commits_what_has_finished(judge):
    server, prompts = judge.server, draw_prompts(10, 5)
    replies = server.generate_all(prompts, **judge.asking)
    server.process.terminate()
    server.process.wait(120)
    judge.check(prompts, replies, flush=False)
    assert "routelake failed" not in server.log
