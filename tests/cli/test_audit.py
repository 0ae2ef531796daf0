import re
import shlex

import numpy as np
import pytest
import torch

import routelake
from routelake.models.moe import model_shape
from routelake.train import collate
from tests.cli.tiny_folder import save_tiny_model
from tests.tiny_models import tiny_model
from tests.train.reference import by_hand, seen_by_experts, stacked_ids
from tests.train.samples import append, content

IDS = ["it's", "b", "c"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "deepseek_v3")


@pytest.fixture
def lake(tmp_path):
    """Rollouts of an engine that chose experts at random, with the log-probabilities that those experts give."""
    network, lake = tiny_model("deepseek_v3"), routelake.Lake(tmp_path / "lake")
    with lake.create_run("draft", model_shape(network)).writer() as writer:
        for number, name in enumerate(IDS):
            append(writer, name, 8 + number)
    with lake.create_run("r'1", model_shape(network)).writer() as writer:
        for step, routing in enumerate(lake.run("draft").get_many(IDS)):
            batch = collate([routing])
            with by_hand(network, batch):
                logprobs = next_logprobs(network, batch)
            options = {"prompt_tokens": 2, "step": step, "group": "g", "labels": {"domain": "math"}}
            writer.append(routing.request_id, routing.token_ids, routing.experts[:-1], logprobs=logprobs[1:], **options)
    return lake


@torch.no_grad()
def next_logprobs(network, batch):
    return network(batch.input_ids).logits[0, :-1].log_softmax(1).gather(1, batch.input_ids[0, 1:, None])[:, 0]


def figures(out, row):
    return [float(cell.rstrip("%")) for cell in re.search(f"{row} +(.*)", out)[1].split()]


def test_it_prints_the_gap_and_stores_the_trainers_routing_for_sql(routelake_cli, lake, model):
    ended = routelake_cli("audit", lake.url, "--run", "r'1", "--model", model, "--batch-size", 2, "--threshold", 1.5)
    assert ended.status == 0, ended.err

    network, ratios, overlaps = tiny_model("deepseek_v3"), [], []
    for recorded, stored in zip(lake.run("r'1").get_many(IDS), lake.run("r'1-trainer").get_many(IDS), strict=True):
        batch = collate([recorded])
        with seen_by_experts(network) as seen:
            logprobs = next_logprobs(network, batch).numpy()
        own = stacked_ids(seen, batch)[0].numpy()
        assert np.array_equal(np.sort(stored.experts), np.sort(own)) and stored.valid.all()
        np.testing.assert_allclose(stored.logprobs[1:], logprobs, atol=1e-4)
        assert (stored.step, stored.group, stored.labels) == (recorded.step, "g", {"domain": "math"})
        ratios += list(np.exp(logprobs[1:] - recorded.logprobs[2:]))
        rows = zip(own[:-1], recorded.experts, strict=False)
        overlaps += [[len(set(a) & set(b)) for a, b in zip(*row, strict=True)] for row in rows]
    ratios, overlaps = np.array(ratios), np.array(overlaps)
    shares = [np.maximum(ratios, 1 / ratios) > 1.5, overlaps < 2, (overlaps < 2).any(1)]
    expected = [np.mean(ratios - 1 - np.log(ratios)), *(100 * share.mean() for share in shares)]
    assert figures(ended.out, "native routing") == pytest.approx(expected, rel=0.01)
    assert figures(ended.out, "with replay") == pytest.approx([0, 0, 0, 0], abs=1e-8)

    compared = routelake_cli(*shlex.split(ended.out.splitlines()[-1])[1:], "--format", "csv")
    by_layer = [float(line.split(",")[1]) for line in compared.out.splitlines()[1:]]
    assert by_layer == pytest.approx(1 - overlaps.mean(0) / 2)


def test_a_second_audit_replaces_the_requests_that_it_covers(routelake_cli, lake, model):
    command = ["audit", lake.url, "--run", "r'1", "--model", model]
    assert routelake_cli(*command, "--limit", 2).status == 0
    ended = routelake_cli(*command, "--steps", "1-", "--where", "tokens < 10", "--dtype", "bfloat16")
    assert "Replacing 1 requests" in ended.err
    sources = routelake.connect(lake).sql("SELECT request_id, source FROM segments WHERE run LIKE '%trainer'")
    assert sorted(sources.fetchall()) == [("b", "audit in bfloat16"), ("it's", "audit in float32")]


def test_turns_keep_their_phase_and_without_logprobs_kl_is_unknown(routelake_cli, lake, model):
    run = lake.create_run("turns", lake.run("draft").shape)
    tokens, experts, _ = content("a", 10, run.shape)
    with run.writer() as writer:
        writer.append("a", tokens[:4], experts[:3], prompt_tokens=2)
        writer.append("a", tokens[:8], experts[3:7], start=3, prompt_tokens=6)
        writer.append("a", tokens, experts[7:], start=7, prompt_tokens=10)
    ended = routelake_cli("audit", lake.url, "--run", "turns", "--model", model, "--into", "own")
    assert "unknown" in ended.out and "KL needs the rollouts' logprobs" in ended.err
    stored = lake.run("own").get("a")
    assert (stored.sampled.nonzero()[0].tolist(), stored.complete) == ([2, 3, 6, 7], True)


def test_what_cannot_be_audited_gives_one_line_and_harms_no_run(routelake_cli, lake, model):
    shape = lake.run("draft").shape
    for name, tokens in [("blind", None), ("large", [5, 6, 700])]:
        with lake.create_run(name, shape).writer() as writer:
            writer.append("a", tokens, content("a", 3, shape)[1])
    with lake.create_run("other", routelake.ModelShape(3, 8, 2)).writer() as writer:
        append(writer, "a")
    for options, message in [
        (["--run", "absent"], "no run 'absent'"),
        (["--run", "r'1", "--into", "draft"], "is not an audit of"),
        (["--run", "draft", "--into", "draft"], "is not an audit of"),
        (["--run", "draft", "--steps", 7], "no complete request"),
        (["--run", "draft", "--where", "nonsense"], "nonsense"),
        (["--run", "other"], "the model has 3 layers (dense: 0)"),
        (["--run", "blind"], "without token ids"),
        (["--run", "large"], "has token 700"),
    ]:
        ended = routelake_cli("audit", lake.url, "--model", model, *options)
        assert ended.status == 1 and message in ended.err.splitlines()[-1]
    assert lake.run("draft").request_ids() == sorted(IDS)


def test_the_demo_shows_that_rounding_moves_routers_and_replay_holds_them(routelake_cli, model, tmp_path):
    ended = routelake_cli("demo", tmp_path / "lake", "--model", model)
    native, replayed = figures(ended.out, "native routing"), figures(ended.out, "with replay")
    assert native[0] > replayed[0] > 0
    assert native[2] > replayed[2] == 0
