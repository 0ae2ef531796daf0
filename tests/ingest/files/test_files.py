import gzip
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

import routelake
from routelake.ingest.files.listing import list_items
from routelake.ingest.files.store_files import Options, Report, ingest_items
from tests.ingest.samples import DATA, SMALL, SMALL_OPTIONS, Sample, numpy_reads, real

SAMPLES = {f"é{number}": Sample.make(number) for number in range(3)}
REPLIES = [sample.vllm(name) for name, sample in SAMPLES.items()]


def lines(values, **options):
    return "".join(json.dumps(value, ensure_ascii=False, **options) + "\n" for value in values)


def ingest(cli, tmp_path, content, *options):
    (tmp_path / "in.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return cli("ingest", tmp_path / "in.jsonl", "--run", "r", *options)


CLEAN = lines(REPLIES)
FORMS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n\t\n"),
    "no last newline": CLEAN.rstrip(),
    "pretty": lines(REPLIES, indent=2),
    "array": json.dumps(REPLIES),
    "pretty array": json.dumps(REPLIES, indent=4),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip members with boms": b"".join(gzip.compress(lines([reply]).encode("utf-8-sig")) for reply in REPLIES),
    "every line twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_lake(lake, cli, tmp_path, form):
    assert ingest(cli, tmp_path, FORMS[form], "--format", "vllm", *SMALL_OPTIONS).status == 0
    run = lake.run("r")
    assert (run.shape, run.request_ids()) == (SMALL, list(SAMPLES))
    for name, sample in SAMPLES.items():
        sample.check(run.get(name))
        assert len(run.segments(name)) == 1


def test_a_folder_of_real_replies_is_stored_and_a_second_run_changes_nothing(lake, cli, tmp_path):
    folder = shutil.copytree(DATA / "vllm", tmp_path / "in" / "step_0")
    (folder / "._chat_plain.json").write_bytes(b"\0\5\26\7")
    (tmp_path / "config.json").write_text('{"num_hidden_layers":24,"num_local_experts":32,"num_experts_per_tok":8}')
    arguments = "ingest", tmp_path / "in", "--run", "r", "--model", tmp_path, "--step", 4, "--label", "a=b=c"
    first = cli(*arguments)
    assert first.status == 1 and "Stored 8 sequences" in first.out
    assert "too_big.json:1: the reply is the engine's error" in first.err and "chat_stream.sse" in first.err
    routing = lake.run("r").get(real("chat_plain")["id"])
    np.testing.assert_array_equal(routing.experts[:-1], numpy_reads(real("chat_plain")["choices"][0]))
    assert (routing.step, routing.labels) == (4, {"a": "b=c"})
    before = sorted((tmp_path / "lake").rglob("*"))
    assert "8 were there already" in cli(*arguments).out
    assert sorted((tmp_path / "lake").rglob("*")) == before


def test_a_file_that_grew_adds_only_what_is_new(lake_url, tmp_path):
    run, path = routelake.Lake(lake_url).create_run("r", SMALL), tmp_path / "in.jsonl"
    reports = []
    for count in (2, 3):
        path.write_text(lines(REPLIES[:count]), "utf-8")
        job = pickle.loads(pickle.dumps((ingest_items, run, list_items([path]).items, Options())))
        reports.append(pickle.loads(pickle.dumps(job[0](*job[1:]))))
    assert reports == [Report(stored=2, tokens=18), Report(stored=1, tokens=9, repeated=2)]


def test_bad_records_are_reported_by_line_and_the_good_ones_stored(run, cli, tmp_path):
    good = CLEAN.splitlines()
    no_routing = json.dumps(REPLIES[0] | {"choices": [{"routed_experts": None}]})
    rows = [good[0], good[1][:-200], "", "oops", '{"id":', good[1], no_routing, '{"a":' * 100_000, '{"b": 1}', good[2]]
    result = ingest(cli, tmp_path, "\r\n".join(rows))
    assert (result.status, run.request_ids()) == (1, list(SAMPLES))
    reported = dict(line.split("in.jsonl:")[1].split(": ", 1) for line in result.err.splitlines()[:6])
    assert list(reported) == ["2", "4", "5", "7", "8", "9"]
    assert "cut short" in reported["2"] and "'oops'" in reported["4"]
    assert "--enable-return-routed-experts" in reported["7"] and "its keys are b" in reported["9"]
    assert result.err.splitlines()[-1].startswith("routelake: 6 of the records failed, the first being ")


@pytest.mark.parametrize("array", [False, True])
def test_one_bad_pretty_record_costs_no_other(run, cli, tmp_path, array):
    text = json.dumps(REPLIES, indent=2) if array else lines(REPLIES, indent=2)
    text = text.replace('"\\u00e91"', "oops").replace('"é1"', "oops")
    result = ingest(cli, tmp_path, text)
    assert run.request_ids() == ["é0", "é2"]
    assert f"in line {text[: text.index('oops')].count(chr(10)) + 1}" in result.err and ": 1 of the" in result.err


@pytest.mark.parametrize(
    ("content", "cause", "kept"),
    [
        (gzip.compress(CLEAN.encode())[:-30], "ended before the end-of-stream", 2),
        (json.dumps(REPLIES)[:-1], "ends inside an array", 3),
        ("\n", "holds no replies", 0),
        (": ping\n\ndata: [DONE]\n\n", "holds no replies", 0),
        (b"PK\3\4....", "it is a zip file", 0),
        ((DATA / "vllm" / "chat_stream.sse").read_bytes(), "stream=false", 0),
    ],
    ids=range(6),
)
def test_a_file_that_is_cut_or_of_another_kind_is_no_success(run, cli, tmp_path, content, cause, kept):
    result = ingest(cli, tmp_path, content)
    assert result.status == 1 and cause in result.err
    assert len(run.request_ids()) == kept


def test_a_record_past_the_limit_is_skipped_in_bounded_memory(run, cli, tmp_path):
    with gzip.open(tmp_path / "in.gz", "wb", compresslevel=1) as file:
        file.writelines([b'{"routed_experts": "', *[b"A" * (1 << 20)] * 64, b'"}\n', CLEAN.encode()])
    tracemalloc.start()
    result = cli("ingest", tmp_path / "in.gz", "--run", "r", "--max-bytes", 2_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "in.gz:1: the record is past the limit of 2,000,000 bytes" in result.err
    assert run.request_ids() == list(SAMPLES)
    assert peak < 24 << 20


def test_records_may_bring_their_own_ids_and_tags(lake, cli, tmp_path):
    run = lake.create_run("r", routelake.ModelShape(24, 32, 8))
    resent = real("chat_turn2_full")
    content = lines(
        [
            {"request_id": "t", "final": False, "labels": {"level": 3}, "reply": real("chat_plain")},
            {"request_id": "t", "step": 9.0, "reply": resent},
            {"custom_id": "b", "response": {"status_code": 200, "body": real("completions_plain")}, "error": None},
        ]
    )
    assert ingest(cli, tmp_path, content, "--step", 1, "--label", "domain=x").status == 0
    joined, batch = run.get_many(["t", "b"])
    np.testing.assert_array_equal(joined.experts[:-1], numpy_reads(resent["choices"][0]))
    assert (joined.complete, joined.step, joined.labels, batch.step) == (True, 9, {"domain": "x", "level": "3"}, 1)
    assert "3 were there already" in ingest(cli, tmp_path, content).out


def test_a_history_resent_under_new_weights_is_a_repeat_the_second_time(run, cli, tmp_path):
    first, second = Sample.make(0), Sample.make(1, prompt=11)
    second.prompt[:9] = first.prompt + first.output
    content = lines({"request_id": "t", "reply": sample.sglang()} for sample in (first, second))
    assert ingest(cli, tmp_path, content).status == 0
    np.testing.assert_array_equal(run.get("t").experts[:-1], np.concatenate([first.experts, second.experts[8:]]))
    assert "2 were there already" in ingest(cli, tmp_path, content).out
    run.compact()
    assert "2 were there already" in ingest(cli, tmp_path, content).out


@pytest.mark.parametrize("together", [False, True])
def test_a_turn_that_comes_again_as_the_last_completes_its_request(run, cli, tmp_path, together):
    records = [{"request_id": "t", "final": final, "reply": REPLIES[0]} for final in (False, True)]
    for part in [records] if together else [records[:1], records[1:]]:
        assert ingest(cli, tmp_path, lines(part)).status == 0
    assert run.get("t").complete
    assert "2 were there already" in ingest(cli, tmp_path, lines(records)).out
    run.compact()
    assert "2 were there already" in ingest(cli, tmp_path, lines(records)).out


@pytest.mark.parametrize("order", [1, -1])
def test_a_partial_rollout_that_is_aborted_as_it_resumes_is_no_clash(run, cli, tmp_path, order):
    sample = Sample.make()
    choice = {"finish_reason": "abort", "token_ids": [], "routed_experts": None}
    aborted = {"id": "x", "prompt_token_ids": sample.prompt + sample.output, "choices": [choice]}
    content = lines({"request_id": "t", "final": False, "reply": reply} for reply in [sample.vllm(), aborted][::order])
    assert ingest(cli, tmp_path, content).status == 0
    sample.check(run.get("t"))
    assert "2 were there already" in ingest(cli, tmp_path, content).out


def test_turns_that_disagree_are_reported_every_time(run, cli, tmp_path):
    content = lines([Sample.make(0).vllm(), Sample.make(1, prompt=11).vllm(), REPLIES[0]])
    for _ in range(2):
        result = ingest(cli, tmp_path, content)
        assert result.status == 1 and "in.jsonl:2: the turns of 'r' disagree" in result.err
    assert len(run.segments("r")) == 2


def test_a_reused_id_never_hides_a_record(run, cli, tmp_path):
    content = lines([Sample.make(0).vllm(), Sample.make(1).vllm()])
    for _ in range(2):
        assert "in.jsonl:2: the run has other tokens or routing" in ingest(cli, tmp_path, content).err
    Sample.make(0).check(run.get("r"))


def test_a_whole_reply_fills_the_gap_before_its_offset_twin(run, cli, tmp_path):
    sample = Sample.make()
    assert "no rows for the start" in ingest(cli, tmp_path, lines([sample.vllm(start=3)])).err
    assert ingest(cli, tmp_path, lines([sample.vllm()])).status == 0
    sample.check(run.get("r"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "there is no run 'r'"),
        (["--layers", 4], "the three go together"),
        ([*SMALL_OPTIONS, "--model", "."], "not both"),
        ([*SMALL_OPTIONS[:-1], "4"], "--dense-layers takes"),
        ([*SMALL_OPTIONS, "--label", "x"], "NAME=VALUE"),
        ([*SMALL_OPTIONS, "--format", "sglang"], "in the format of vllm, not sglang"),
        ([*SMALL_OPTIONS, "no-such-file"], "cannot read no-such-file"),
        ([*SMALL_OPTIONS, "s3://bucket/replies"], "not a URL"),
    ],
)
def test_a_mistake_in_the_command_is_named(cli, tmp_path, options, cause):
    result = ingest(cli, tmp_path, CLEAN, *options)
    assert result.status == 1 and cause in result.err


def test_a_store_that_fails_stops_the_ingest_and_the_next_one_finishes_it(run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("routelake.ingest.files.store_files._HELD_BYTES", 1)
    monkeypatch.setattr("routelake.lake.write.exit_flush.watch", lambda *arguments: None)
    (tmp_path / "lake" / "tokens").touch()
    result = ingest(cli, tmp_path, CLEAN)
    assert result.status == 1 and "Stored" not in result.out and "tokens" in result.err
    (tmp_path / "lake" / "tokens").unlink()
    assert ingest(cli, tmp_path, CLEAN).status == 0
    for name, sample in SAMPLES.items():
        sample.check(run.get(name))
