"""The wheel, installed with no pins and one extra at a time, does that extra's main job.

It does so with the newest versions of what it needs, and with the lowest that it declares.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import distribution

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import routelake
from tests.cli.tiny_folder import save_tiny_model
from tests.ingest.http.servers import Engine, serve
from tests.ingest.samples import SMALL, SMALL_OPTIONS, Sample
from tests.install.requirements import ROOT, declared, uv

pytestmark = pytest.mark.installs
both_ends = pytest.mark.parametrize("lowest", ["nothing", "everything"], ids=["newest", "lowest"])
# Ray's defaults reach for other hosts, in ways that differ from release to release.
LOOPBACK_ONLY = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


@pytest.fixture
def install(wheel, tmp_path, monkeypatch):
    """Returns the new environment's bin folder. `lowest` is the package to hold at its floor, or everything."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def install(extra, lowest):
        held = [need for need in declared(extra) if lowest == "everything" or need.startswith(f"{lowest}>")]
        uv("venv", "--python", os.environ.get("UV_PYTHON", sys.executable), "env")
        uv("pip", "install", "--python", "env", "--resolution", "lowest-direct", f"{wheel}[{extra}]", *held)
        print(uv("pip", "freeze", "--python", "env"))  # shown if the test fails
        return tmp_path / "env/bin"

    return install


def run_job(programs, name, lake, under=()):
    script = ROOT / "tests/install/jobs" / name
    subprocess.run([*under, programs / "python", "-P", script, lake, ROOT / "tests"], check=True, timeout=600)


@contextmanager
def client_of(*command):
    """Starts a server, and takes its address from the first line that has one."""
    with subprocess.Popen(
        [*command, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", line := server.stdout.readline())):
                assert line, "the server ended"
                print(line, end="")
            with httpx.Client(base_url=url[0], trust_env=False, timeout=120) as client:
                yield client
        finally:
            server.terminate()
            print(server.stdout.read())


def write_run(url, token_ids, **options):
    experts = np.random.default_rng(0).random((len(token_ids) - 1, 2, 4)).argsort()[:, :, :2]
    with routelake.Lake(url).create_run("run", routelake.ModelShape(2, 4, 2), **options).writer() as writer:
        writer.append("a", token_ids, experts, prompt_tokens=2, step=0)
    return experts


# Arrow is built against numpy without declaring it, so one may be old beside a new other.
@pytest.mark.parametrize("lowest", ["nothing", "everything", "numpy", "pyarrow"], ids="lowest-{}".format)
def test_with_no_extra_a_lake_on_s3_is_written_read_queried_and_kept(install, lowest, s3_url):
    run_job(install("", lowest), "core.py", s3_url)


@both_ends
def test_with_the_ingest_extra_the_proxy_stores_a_replys_routing(install, lowest, tmp_path):
    programs, sample = install("ingest", lowest), Sample.make()
    with (
        serve(Engine(json.dumps(sample.sglang("a")).encode()).app) as upstream,
        client_of(
            programs / "routelake", "proxy", "lake", "--upstream", upstream, "--run", "r", *SMALL_OPTIONS
        ) as client,
    ):
        assert client.post("/generate", json={}).json()["meta_info"]["routed_experts"]["request_id"] == "a"
    run = routelake.Lake(tmp_path / "lake").run("r")
    assert run.shape == SMALL
    sample.check(run.get("a"))


@both_ends
def test_with_the_dashboard_extra_charts_tokens_sql_and_gauges_are_served(install, lowest, tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    experts = write_run(tmp_path / "lake", tokenizer.encode("a lake, 湖").ids, model=str(tmp_path))

    with client_of(install("dashboard", lowest) / "routelake", "dashboard", "lake") as client:

        def rows(chart, **values):
            return client.get(f"/api/charts/{chart}", params={"run": "run", **values}).raise_for_status().json()["rows"]

        assert [client.get(path).status_code for path in ("/", "/plotly.min.js", "/api/lake")] == [200] * 3
        assert sum(row[2] for row in rows("heatmap")) == experts.size
        assert "".join(row[-1] for row in rows("request_tokens", request="a", start=0, stop=99)) == "a lake, 湖"
        assert "l" in [row[-1] for row in rows("expert_tokens", layer=0, expert=experts[2, 0, 0])]  # its only use
        assert client.post("/api/sql", content="SELECT count(*) FROM routing").json()["rows"] == [[experts.size]]
        assert 'run="run"' in client.get("/metrics").text


@both_ends
@pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux's network namespaces")
def test_with_the_ray_extra_upkeep_and_scans_run_on_a_cluster(install, lowest, tmp_path):
    write_run(tmp_path / "lake", np.arange(20))
    run_job(install("ray", lowest), "on_ray.py", tmp_path / "lake", under=LOOPBACK_ONLY)


def test_with_the_lowest_transformers_the_demo_records_and_replays(install, tmp_path):
    """torch is too large to install again, so the environment borrows ours."""
    programs, torch = install("", "everything"), distribution("torch")
    [floor] = [need for need in declared("transformers") if need.startswith("transformers")]
    uv("pip", "install", "--python", "env", "--resolution", "lowest-direct", floor)
    uv("pip", "install", "--python", "env", "jinja2", "networkx", "sympy")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (site / name).symlink_to(torch.locate_file(name))
    subprocess.run([programs / "routelake", "demo", "lake", "--model", save_tiny_model(tmp_path / "model")], check=True)
    run = routelake.Lake(tmp_path / "lake").run("demo")
    assert [routing.valid[:-1].all() for routing in run.get_many(run.request_ids())] == [True] * 16
