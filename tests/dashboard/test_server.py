"""The dashboard over HTTP: its answers, its guards and its gauges."""

import csv
import subprocess
import sys

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import routelake
from routelake.cli import main
from routelake.dashboard import guard, vocabulary
from tests.dashboard.serving import serve
from tests.query import granite


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


def chart(url, name, **values):
    return get(f"{url}/api/charts/{name}", params=values)


def records(url, name, **values):
    response = chart(url, name, **values)
    assert response.status_code == 200, response.text
    return [dict(zip(response.json()["columns"], row, strict=True)) for row in response.json()["rows"]]


def test_a_chart_its_download_and_its_shown_query_agree(granite_url):
    filters = {"run": "grpo", "first_step": 1, "phase": "response", "label": "domain", "value": "code"}
    expected = granite.load(first_step=1, phase="response", labels={"domain": "code"}).ravel().tolist()
    answer = chart(granite_url, "heatmap", **filters).json()
    downloaded = csv.DictReader(chart(granite_url, "heatmap", **filters, format="csv").text.splitlines())
    copied = httpx.post(f"{granite_url}/api/sql", content=answer["query"], trust_env=False, timeout=60).json()
    assert [row[2] for row in answer["rows"]] == [int(row["tokens"]) for row in downloaded] == expected
    assert copied["rows"] == answer["rows"]


def test_every_value_of_a_label_is_offered(granite_url):
    domains = ("code", "math", "multilingual", "prose")
    assert chart(granite_url, "labels", run="grpo").json()["rows"] == [["domain", domain] for domain in domains]


def test_the_charts_over_time_match_numpy(granite_url):
    load = granite.step_loads()
    ratio = load / load.mean(axis=2, keepdims=True)
    max_vio = ratio.max(axis=2) - 1
    balance = np.array(chart(granite_url, "balance", run="grpo").json()["rows"])
    np.testing.assert_allclose(balance[:, 1:3], np.stack([max_vio.mean(axis=1), max_vio.max(axis=1)], 1))
    assert balance[:, 3].tolist() == max_vio.argmax(axis=1).tolist()  # the first of those that tie
    history = np.array(chart(granite_url, "expert_history", run="grpo", layer=9, expert=20).json()["rows"])
    np.testing.assert_allclose(history[:, 1:], np.stack([load[:, 9, 20], ratio[:, 9, 20]], 1))
    rewards = [r.reward for r in granite.rollouts() if r.step == 3 and r.reward is not None]
    assert chart(granite_url, "reward", run="grpo", first_step=3).json()["rows"] == [
        [3, np.mean(rewards), len(rewards)]
    ]


@pytest.mark.parametrize(
    ("name", "values", "status", "message"),
    [
        ("heatmap", {"run": "nope"}, 404, "there is no run 'nope'"),
        ("nope", {}, 404, "there is no chart"),
        ("heatmap", {}, 400, "needs a value for run"),
        ("heatmap", {"run": "grpo", "first_step": "1 OR true"}, 400, "must be a whole number"),
        ("balance", {"run": "grpo", "by": "day"}, 400, "by must be"),
        ("ranks", {"run": "grpo", "ranks": 99}, 400, "ranks must be at most 32"),
    ],
)
def test_a_bad_question_is_explained(granite_url, name, values, status, message):
    response = chart(granite_url, name, **values)
    assert response.status_code == status and message in response.json()["error"]


def test_missing_rows_are_counted_whether_or_not_the_last_token_has_routing(tmp_path):
    rows = {"sampled": [0, -1], "forced": [0, -1, 1], "forced whole": [0, 1, 1], "bare": [-1, -1]}
    with routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(1, 2, 1)).writer() as writer:
        for request_id, experts in rows.items():
            writer.append(request_id, [5, 6, 7], np.reshape(experts, (-1, 1, 1)))

    def missing(name, **values):
        found = csv.DictReader(chart(url, name, run="r", format="csv", **values).text.splitlines())
        return {row["request_id"]: int(row["missing_tokens"]) for row in found}

    with serve(tmp_path) as url:
        assert missing("requests") == {request_id: experts.count(-1) for request_id, experts in rows.items()}
        assert all(missing("request", request=each) == {each: rows[each].count(-1)} for each in rows)


def test_gauges_describe_each_run_and_its_newest_step(granite_url):
    families = text_string_to_metric_families(get(f"{granite_url}/metrics").text)
    found = {
        (sample.name, sample.labels.get("layer") or sample.labels.get("kind")): sample.value
        for family in families
        for sample in family.samples
        if sample.labels["run"] == "grpo"
    }
    newest = granite.step_loads()[-1, 7]
    assert found["routelake_max_vio", "7"] == pytest.approx(newest.max() / newest.mean() - 1)
    assert found["routelake_tokens", None] == 32 * (granite.ROWS + 1)
    assert (found["routelake_alerts", "missing_routing"], found["routelake_alerts", "dead_expert"]) == (1, 0)


def test_deletes_compaction_and_gc_show_in_the_next_answer(tmp_path):
    lake, rollouts = routelake.Lake(tmp_path), granite.rollouts()[:3]
    run = lake.create_run("r", granite.SHAPE)
    with run.writer() as writer:
        for rollout in rollouts:
            granite.append(writer, rollout)

    def load_once_seen(known=[]):  # noqa: B006
        while (version := get(f"{url}/api/lake").json()["runs"][0]["version"]) in known:
            pass
        known.append(version)
        return [row[2] for row in chart(url, "heatmap", run="r").json()["rows"]]

    with serve(tmp_path) as url:
        assert load_once_seen() == granite.load(rollouts).ravel().tolist()
        run.delete([rollouts[0].request_id])
        assert load_once_seen() == granite.load(rollouts[1:]).ravel().tolist()
        run.delete([rollouts[1].request_id])
        run.compact()
        lake.gc(grace=0)
        assert load_once_seen() == granite.load(rollouts[2:]).ravel().tolist()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9000"}, 200),
        ({"host": "[::1]:9000"}, 200),
        ({"host": "rebound.example"}, 400),
        ({"host": "127.0.0.1.rebound.example"}, 400),
        ({"host": "rebound.example@127.0.0.1"}, 400),
        ({"origin": "http://other.example"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
)
def test_other_host_names_and_other_sites_are_refused(granite_url, headers, status):
    assert get(f"{granite_url}/api/lake", headers=headers).status_code == status


def test_a_token_is_demanded_on_every_route_and_moves_into_a_cookie(tmp_path):
    with serve(tmp_path, token="sé;same", hosts=["team.example"]) as url:
        for path in ("/", "/api/lake", "/metrics", "/static/app.js", "/plotly.min.js", "/?token=wrong"):
            assert get(url + path).status_code == 401
        with httpx.Client(trust_env=False, follow_redirects=True) as client:
            assert client.get(url, params={"token": "sé;same", "page": "sql"}).url == f"{url}/?page=sql"
            assert client.get(f"{url}/api/lake").status_code == 200
        for host, status in {"team.example": 200, "other.example": 400}.items():
            assert get(f"{url}/api/lake", params={"token": "sé;same"}, headers={"host": host}).status_code == status


def test_beyond_loopback_the_command_makes_up_a_token(tmp_path, monkeypatch, capsys):
    from routelake.dashboard import server

    listen, apps = server.listen, []
    monkeypatch.setattr(server, "listen", lambda host, port: listen("127.0.0.1", 0))
    monkeypatch.setattr("uvicorn.Server.run", lambda self, sockets: apps.append(self.config.app))
    with pytest.raises(SystemExit):
        main(["dashboard", str(tmp_path), "--host", "0.0.0.0"])
    token = capsys.readouterr().out.split("?token=")[1].strip()
    [middleware] = apps[0].user_middleware
    assert len(token) >= 32 and (middleware.cls, middleware.args[0]) == (guard.Guard, token)


def test_the_command_serves_on_loopback_without_torch_and_names_a_taken_port(tmp_path, capsys):
    script = "import sys; sys.modules['torch'] = None; from routelake.cli import main; main()"
    command = [sys.executable, "-c", script, "dashboard", str(tmp_path), "--port", "0", "--token", "t"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(process.stdout.readline().split()[-1])
            assert url.host == "127.0.0.1"
            assert get(url.join("/metrics"), headers={"authorization": "Bearer t"}).status_code == 200
            with pytest.raises(SystemExit):
                main(["dashboard", str(tmp_path), "--port", str(url.port)])
            assert "Address already in use" in capsys.readouterr().err
        finally:
            process.terminate()


def test_a_character_that_spans_tokens_is_shown_whole(tmp_path):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = [*tokenizer.encode("a 湖é").ids, None, 10**6]
    assert vocabulary.load(str(tmp_path)).in_sequence(ids) == ["a", " ", "", "", "湖", "", "é", None, None]
    with pytest.raises(routelake.InputError, match="no readable tokenizer"):
        vocabulary.load(str(tmp_path / "absent"))


def test_top_tokens_are_those_that_mark_the_expert_and_not_those_that_tie(tmp_path):
    """Expert 0 gets 40 tokens that come once, and most of two that come often. Expert 1 gets a frequent one's half."""
    pairs = [(token, 0) for token in range(40)] + [(900, 0)] * 30 + [(901, 0)] * 18 + [(901, 1)] * 2
    pairs += [(902, 0)] * 20 + [(902, 1)] * 500 + [(token, 2) for token in range(100, 140)]
    with routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(1, 3, 1)).writer() as writer:
        writer.append("a", [token for token, _ in pairs], [[[expert]] for _, expert in pairs])
    with serve(tmp_path) as url:
        marked, tied = (chart(url, "expert_tokens", run="r", layer=0, expert=each).json()["rows"] for each in (0, 2))
    assert [row[:4] for row in marked] == [[900, 30, 1, 30], [901, 18, 0.9, 20]]
    assert {row[4] for row in tied} == {40} and len(tied) == 12 and max(tied)[0] > 111


def test_the_gauges_of_balance_wait_for_a_step_to_arrive(tmp_path):
    with routelake.Lake(tmp_path).create_run("r", routelake.ModelShape(1, 2, 1)).writer() as writer:
        writer.append("whole", None, [[[0]], [[1]]] * 10, step=0)
        writer.append("begun", None, [[[0]]] * 2, step=1)
    with serve(tmp_path) as url:
        assert 'routelake_dead_experts{layer="0",run="r"} 0' in get(f"{url}/metrics").text
