"""What routelake does with no extra: python core.py LAKE TESTS_FOLDER."""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np

import routelake
import routelake.cli


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            routelake.cli.main([str(argument) for argument in arguments])
        except SystemExit as ended:
            assert not ended.code, arguments
    return output.getvalue()


def answer(lake, query):
    return json.loads(command("sql", lake, f"SELECT ({query}) AS answer", "--format", "json"))[0]["answer"]


def main(url, tests):
    experts = np.random.default_rng(0).random((99, 3, 8)).argsort()[:, :, :2]
    run = routelake.Lake(url).create_run("run", routelake.ModelShape(3, 8, 2), rollup_labels=["domain"])
    with run.writer() as writer:
        for step, request_id in enumerate("abc"):
            tags = {"prompt_tokens": 20, "step": step, "labels": {"domain": "math"}}
            writer.append(request_id, np.arange(50), experts[:49], **tags)
            writer.flush()
            writer.append(request_id, np.arange(100), experts, **tags)
            writer.annotate(request_id, reward=1.0)
    with routelake.WriterProcess(run) as writer:
        writer.append("d", np.arange(100), experts)
    command("check", url)
    command("delete", url, "--run", "run", "--request", "c", "--request", "d")
    for _ in ("as written", "compacted"):
        for routing in run.get_many(["a", "b"], layers=[1, 2]):
            np.testing.assert_array_equal(routing.experts[:-1], experts[:, 1:])
        expected = 2 * int((experts == 5).sum())
        assert answer(url, "SELECT count(*) FROM routing WHERE expert = 5") == expected
        assert answer(url, "SELECT sum(tokens)::INT FROM expert_load WHERE expert = 5") == expected
        command("compact", url)
    command("gc", url, "--grace", 0)
    command("verify", url)
    assert "run" in command("runs", url)
    command("stats", url, "--run", "run")
    command("export", url, "--run", "run", "--format", "npz", "-o", "run.npz")
    assert np.load("run.npz").files

    reply = tests / "ingest/data/vllm/chat_n2.json"
    command("ingest", url, reply, "--run", "ingested", "--layers", 24, "--experts", 32, "--top-k", 8)
    assert len(routelake.Lake(url).run("ingested").request_ids()) == 2
    assert answer(tests / "lake/data/version-1", "SELECT count(*) FROM requests") == 4
    for name in routelake.cli.COMMANDS:
        assert "Usage" in command(name, "--help")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
