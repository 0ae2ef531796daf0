import shlex
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled
from transformers import AutoModelForCausalLM, AutoTokenizer

import routelake
from routelake.cli.options.model import load_model
from tests.cli.tiny_folder import save_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "deepseek_v3")


@pytest.fixture
def record(routelake_cli, model, tmp_path):
    (tmp_path / "p.csv").write_text("Prompt;Domain;id\n" + "".join(f"{'ab' * n};d{n % 2};{n}\n" for n in range(1, 7)))
    options = "--run", "r", "--prompts", tmp_path / "p.csv", "--max-new-tokens", 5
    return lambda *more: routelake_cli("record", tmp_path / "lake", *options, "--model", model, *more)


def test_record_stores_what_a_forward_pass_over_each_rollout_routes(record, model, tmp_path):
    ended = record("--samples", 2, "--batch-size", 5, "--seed", 1, "--step", 4)
    assert (ended.status, "Recorded 12 requests" in ended.out) == (0, True)
    run = routelake.Lake(tmp_path / "lake").run("r")
    assert (run.rollup_labels, run.shape.moe_layers) == (("domain",), (1, 2))

    network, tokenizer, seen = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model), []
    for layer in network.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    for routing in run.get_many(run.request_ids()):
        number = int(routing.labels["id"])
        assert tokenizer.decode(routing.token_ids[~routing.sampled]) == f"Q:{'ab' * number}A:"
        assert (routing.labels["domain"], routing.step, routing.complete) == (f"d{number % 2}", 4, True)
        seen.clear()
        network(torch.from_numpy(routing.token_ids[None, :-1]))
        np.testing.assert_array_equal(np.sort(routing.experts[:-1]), np.sort(torch.stack(seen, 1)))


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_sees_the_progress_of_a_download(model, monkeypatch, terminal):
    transformers.logging.enable_progress_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    load_model(str(model))
    assert are_progress_bars_disabled() != terminal


def test_recording_again_adds_requests_of_its_own(record, routelake_cli, tmp_path):
    assert record().status == record("--temperature", 0).status == 0
    statuses = routelake_cli(
        "sql", tmp_path / "lake", "SELECT status, count(*) FROM requests GROUP BY ALL", "--format", "csv"
    )
    assert statuses.out.split()[1:] == ["complete,12"]


def test_record_samples_from_the_first_chats_of_a_parquet_data_set(record, model, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": text}], "extra_info": {"split": "train"}} for text in "abc"]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    assert record("--prompts", tmp_path / "train.parquet", "--limit", 2).status == 0
    run, tokenizer = routelake.Lake(tmp_path / "lake").run("r"), AutoTokenizer.from_pretrained(model)
    routings = run.get_many(run.request_ids())
    assert [tokenizer.decode(routing.token_ids[~routing.sampled]) for routing in routings] == ["Q:aA:", "Q:bA:"]
    splits = routelake.connect(tmp_path / "lake").sql("SELECT labels['extra_info'] ->> 'split' FROM requests")
    assert splits.fetchall() == [("train",)] * 2


def test_what_cannot_be_recorded_gets_one_line_and_leaves_no_run(record, tmp_path):
    dense = save_tiny_model(tmp_path / "dense", "llama")
    for more, message in [
        (("--model", dense), "cannot capture the routing of LlamaForCausalLM"),
        (("--model", tmp_path / "absent"), "there is no such folder"),
        (("--prompts", tmp_path / "absent.csv"), "absent.csv: No such file"),
        (("--device", "abacus"), "cannot use the device 'abacus'"),
    ]:
        ended = record(*more)
        assert (ended.status, ended.err.count("\n"), message in ended.err) == (1, 1, True), ended.err
    assert routelake.Lake(tmp_path / "lake").runs() == []


def test_the_demo_runs_on_s3_and_what_it_suggests_works(routelake_cli, model, s3_url):
    for _ in range(2):
        ended = routelake_cli("demo", s3_url, "--model", model)
        assert ended.status == 0, ended.err
    assert all(heading in ended.out for heading in ("One request by key", "Expert load", "most unbalanced", "Try next"))
    ask = routelake.connect(s3_url).sql
    for view, run in [("requests", "demo"), ("requests", "demo-trainer"), ("step_metrics", "demo")]:
        assert ask(f"SELECT DISTINCT step FROM {view} WHERE run = '{run}' ORDER BY step").fetchall() == [(0,), (1,)]
    alerts = {kind for (kind,) in ask("SELECT kind FROM alerts WHERE run = 'demo-staged'").fetchall()}
    assert alerts >= {"collapsing_layer", "rising_mismatch", "missing_routing"}
    assert ask("SELECT superseded_from FROM attempts WHERE run = 'demo-staged' AND attempt = 0").fetchall() == [(10,)]
    suggestions = [shlex.split(line)[1:] for line in ended.out.split("Try next")[1].strip().splitlines()]
    statuses = [routelake_cli(*words).status for words in suggestions if words[0] in ("runs", "sql", "stats")]
    assert statuses == [0] * len(statuses) != []
