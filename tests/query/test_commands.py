"""`routelake sql`, `stats`, and the formats of `export` that hold expert load."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import routelake
from routelake.cli.output import sql_shell as shell_module
from routelake.cli.output.query_results import Format
from tests.query import granite


def test_each_format_holds_the_same_rows(routelake_cli, granite_lake):
    query = "SELECT run, requests FROM runs"
    expected = [{"run": "grpo", "requests": 32}, {"run": "trainer", "requests": 12}]
    out = {
        name: routelake_cli("sql", granite_lake, query, "--format", name)[1]
        for name in ("table", "csv", "json", "parquet")
    }
    assert json.loads(out["json"]) == pq.read_table(io.BytesIO(out["parquet"])).to_pylist() == expected
    assert out["csv"].split() == ["run,requests", "grpo,32", "trainer,12"]
    assert out["table"].split()[-4:] == ["grpo", "32", "trainer", "12"]


def test_csv_keeps_text_from_becoming_a_formula(routelake_cli, granite_lake):
    query = """SELECT '=1+1' AS "@name", '+cmd', ' -2', E'\\t=x', -2, 'a=b'"""
    header, row = csv.reader(io.StringIO(routelake_cli("sql", granite_lake, query, "--format", "csv")[1]))
    assert (header[0], row) == ("'@name", ["'=1+1", "'+cmd", "' -2", "'\t=x", "-2", "a=b"])


def test_a_bad_query_is_one_line(routelake_cli, granite_lake):
    status, _, err = routelake_cli("sql", granite_lake, "FROM balance('nope')")
    assert status == 1 and err.count("\n") == 1 and "there is no run 'nope'" in err


@pytest.mark.parametrize(
    ("query", "output_format", "message"),
    [
        ("SELECT 'caf\udce9'", "table", "not UTF-8"),
        (b"SELECT 'caf\xe9'", "table", "not UTF-8"),
        ("SELECT to_days(2_000_000_000)", "csv", "cast it to VARCHAR"),
        ("SELECT max(captured_at) - min(captured_at) FROM steps", "parquet", "cast it to VARCHAR"),
        ("SELECT CASE WHEN range > 900_000 THEN error('late') END FROM range(1_000_000)", "parquet", ": late"),
    ],
)
def test_what_cannot_be_read_or_written_is_one_line(
    routelake_cli, granite_lake, monkeypatch, query, output_format, message
):
    if piped := isinstance(query, bytes):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(query)))
    status, _, err = routelake_cli("sql", granite_lake, *([] if piped else [query]), "--format", output_format)
    assert status == 1 and err.count("\n") == 1 and message in err


def test_a_lost_or_damaged_file_is_explained_without_a_traceback(routelake_cli, tmp_path):
    with routelake.Lake(tmp_path).create_run("r", granite.SHAPE).writer() as writer:
        granite.append(writer, granite.rollouts()[0])
    [tokens], [rollup] = (tmp_path.glob(f"{folder}/**/*.parquet") for folder in ("tokens", "expert_load"))
    tokens.unlink()
    rollup.write_bytes(b"junk")
    assert routelake_cli("sql", tmp_path, "FROM routing")[2] == f"routelake: cannot read {tokens}: it does not exist\n"
    status, _, err = routelake_cli("stats", tmp_path)  # the rollup cannot be counted again
    assert status == 1 and err.count("\n") == 1 and str(tokens) in err


@pytest.mark.parametrize("command", [["sql", "FROM runs"], ["coactivation", "--run", "grpo"]])
def test_parquet_is_not_written_to_a_terminal(routelake_cli, granite_lake, monkeypatch, command):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, err = routelake_cli(command[0], granite_lake, *command[1:], "--format", "parquet")
    assert (status, out) == (1, "") and "redirect it" in err


def test_ctrl_c_stops_a_query_and_the_shell_goes_on(tmp_path, monkeypatch, capsys):
    def typed():
        for _ in range(8):  # whether DuckDB looks for signals depends on which of its threads has the work
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            yield "SELECT count(*) FROM range(10_000_000_000) WHERE hash(range) = 0;"
        yield "SELECT 6 * 7;"
        yield ".quit"

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(shell_module, "_read", typed().__next__)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        shell_module.Shell(str(tmp_path), Format.CSV).run()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert capsys.readouterr().out.split() == ["(6", "*", "7)", "42"]


def shell(lake, home, *lines):
    """Type each line at a prompt of the shell on a terminal, and return all that it printed."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    settings = os.environ | {"XDG_STATE_HOME": str(home), "TERM": "dumb", "INPUTRC": os.devnull}
    command = [sys.executable, "-m", "routelake", "sql", str(lake), "--format", "csv"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=settings) as process:
        os.close(theirs)
        seen = b""
        for number, line in enumerate([*lines, ".quit"]):
            while seen.count(b"routelake> ") + seen.count(b"    ... ") <= number:
                seen += os.read(ours, 65536)
            os.write(ours, ((line() if callable(line) else line) + "\n").encode())
        assert process.wait(30) == 0
    os.close(ours)
    return seen.decode()


def test_the_shell_survives_errors_refreshes_and_keeps_its_history(tmp_path):
    lake = routelake.Lake(tmp_path / "lake")

    def add_a_run():
        lake.create_run("arrived", granite.SHAPE)
        return ".refresh"

    lines = ["FROM nowhere;", "SELECT 'a;", "b' AS text; -- done", ".macros", add_a_run, "SELECT run FROM run\t;"]
    seen = shell(lake.url, tmp_path, *lines)
    assert "nowhere does not exist" in seen and '"a;\r\nb"' in seen and "coactivation" in seen and "arrived" in seen
    assert "arrived" in shell(lake.url, tmp_path, "\x1b[A\x1b[A")  # up, past .quit


def test_stats_prints_the_summary_the_heatmap_and_the_alerts(routelake_cli, granite_lake):
    status, out, _ = routelake_cli("stats", granite_lake, "--run", "grpo")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and {"requests 32", "tokens 4,832", "steps 4, from 0 to 3", "Alerts: 1"} <= set(lines)
    assert "coverage 99.90% (5 tokens without routing)" in lines
    load = granite.load()
    marks = np.array(list("·░▒▓█"))[np.digitize(load / load.mean(axis=1, keepdims=True), [0.25, 0.75, 1.25, 2])]
    assert {f"{layer} {''.join(mark * 2 for mark in row)}" for layer, row in enumerate(marks)} <= set(lines)


@pytest.mark.parametrize(
    ("arguments", "macro"),
    [
        (["coactivation"], "coactivation('grpo'"),
        (["compare", "--other", "trainer", "--per", "request"], "compare_requests('grpo', 'trainer'"),
    ],
)
def test_a_scan_command_gives_its_macros_rows(routelake_cli, granite_lake, granite_sql, arguments, macro):
    filters = ["--layer", 12, "--steps", "1-2", "--phase", "response", "--label", "domain=math", "--format", "json"]
    rows = json.loads(routelake_cli(*arguments, granite_lake, "--run", "grpo", *filters)[1])
    named = "layer := 12, first_step := 1, last_step := 2, phase := 'response', labels := MAP {'domain': 'math'}"
    query = f"FROM {macro}, {named}) ORDER BY ALL"
    assert rows and rows == granite_sql.sql(query).to_arrow_table().to_pylist()


def test_stats_of_an_empty_run_says_so(routelake_cli, tmp_path):
    routelake.Lake(tmp_path).create_run("new", granite.SHAPE)
    status, out, _ = routelake_cli("stats", tmp_path)
    assert status == 0 and "holds no routing yet" in out


@pytest.mark.parametrize(
    ("arguments", "wanted", "filters"),
    [
        ([], lambda r: True, {}),
        (["--steps", "0,2-", "--phase", "prompt"], lambda r: r.step != 1, {"phase": "prompt"}),
        (
            ["--label", "domain=math", "--source", "engine-0"],
            None,
            {"labels": {"domain": "math"}, "source": "engine-0"},
        ),
        (["--prefix", "request-1", "--policy-version", "1"], lambda r: "-1" in r.request_id, {"policy_version": 1}),
        (["--request", "request-3", "--label", "sample=1"], lambda r: r.request_id == "request-3", {}),
    ],
)
def test_eplb_gets_the_filtered_load_without_cached_rows(
    routelake_cli, granite_lake, tmp_path, arguments, wanted, filters
):
    path = tmp_path / "load.npy"
    assert routelake_cli("export", granite_lake, "--run", "grpo", "--format", "eplb", "-o", path, *arguments)[0] == 0
    assert_array_equal(np.load(path), granite.load(list(filter(wanted, granite.rollouts())), cached=False, **filters))


def test_sglang_gets_a_row_for_dense_layers_and_eplb_does_not(routelake_cli, tmp_path):
    torch = pytest.importorskip("torch")
    with routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(3, 4, 2, moe_layers=[1, 2])).writer() as writer:
        writer.append("a", [1, 2, 3], [[[0, 1], [2, 3]], [[0, 2], [3, 2]]])
    for name, file in [("sglang", "s.json"), ("sglang", "s.pt"), ("eplb", "e.pt")]:
        assert routelake_cli("export", tmp_path, "--run", "r", "--format", name, "-o", tmp_path / file)[0] == 0
    expected = [[0, 0, 0, 0], [2, 1, 1, 0], [0, 0, 2, 2]]
    assert json.loads((tmp_path / "s.json").read_text()) == {"logical_count": expected}
    assert torch.load(tmp_path / "s.pt", weights_only=True)["logical_count"].tolist() == expected
    assert torch.load(tmp_path / "e.pt", weights_only=True).tolist() == expected[1:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "sglang"], "must end in .json or .pt"),
        (["--format", "eplb", "--steps", "9"], "no expert load that matches"),
        (["--format", "eplb", "--request", "deleted"], "has no request 'deleted'"),
        (["--format", "eplb", "--label", "math"], "NAME=VALUE"),
        (["--format", "eplb", "--since", "noon"], "noon"),
        (["--format", "npz", "--phase", "prompt"], "belong to sglang, eplb and parquet"),
    ],
)
def test_a_bad_export_writes_nothing(routelake_cli, granite_lake, tmp_path, arguments, message):
    status, _, err = routelake_cli("export", granite_lake, "--run", "grpo", "-o", tmp_path / "load.npy", *arguments)
    assert status == 1 and message in err and not list(tmp_path.iterdir())


def test_a_table_keeps_the_digits_of_a_large_number(routelake_cli, tmp_path):
    out = routelake_cli("sql", tmp_path, "SELECT 20000123 / 2 AS a, 1 / 3 AS b").out
    assert out.split()[-2:] == ["10000061.5", "0.333333"]
