import os
import pickle
import subprocess

import numpy as np
import pytest

import routelake
from routelake import ModelShape
from routelake.export.requests import select, write_npz
from tests.ingest.samples import SMALL_OPTIONS, Sample, stored
from tests.lake import common

SAMPLES = {f"d:{number}:0:0": Sample.make(number, output=2 + number) for number in range(3)}
FILES = {
    "fastdeploy-fused": ["{0}/{0}.pdtensor"],
    "fastdeploy-flat": ["{0}.pdtensor"],
    "fastdeploy-layers": [f"{{0}}/layer_{index}.pdtensor" for index in range(3)],
}


@pytest.fixture
def filled(run):
    for step, (name, sample) in enumerate(SAMPLES.items()):
        stored(run, sample.vllm(name), step=step)
    return run


def test_an_npz_holds_every_request_end_to_end(filled, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("routelake.export.requests._BATCH_BYTES", 300)
    assert cli("export", "--run", "r", "-o", tmp_path / "out.npz").status == 0
    with np.load(tmp_path / "out.npz", allow_pickle=False) as data:
        assert data["request_ids"].tolist() == list(SAMPLES)
        assert (data["layers"].tolist(), data["steps"].tolist()) == ([1, 2, 3], [0, 1, 2])
        for sample, first, end in zip(SAMPLES.values(), data["offsets"], data["offsets"][1:], strict=False):
            np.testing.assert_array_equal(data["experts"][first:end][data["valid"][first:end]], sample.experts)
            assert data["token_ids"][first:end].tolist() == sample.prompt + sample.output
            assert data["logprobs"][first:end][data["sampled"][first:end]].tolist() == sample.logprobs


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        (["--steps", "0,2"], [0, 2]),
        (["--steps", "1-"], [1, 2]),
        (["--steps", "0-1", "--prefix", "d:1"], [1]),
        (["--request", "d:2:0:0"], [2]),
    ],
)
def test_filters_choose_the_requests(filled, cli, tmp_path, options, numbers):
    cli("export", "--run", "r", "-o", tmp_path / "out.npz", *options)
    with np.load(tmp_path / "out.npz") as data:
        assert data["request_ids"].tolist() == [f"d:{number}:0:0" for number in numbers]


@pytest.mark.parametrize("layout", FILES)
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_fastdeploys_files_are_padded_as_its_own_and_come_back_in(filled, lake, cli, tmp_path, layout, dtype):
    out, typed = tmp_path / "out", ["--dtype", dtype] if dtype == "int32" else []
    assert cli("export", "--run", "r", "-o", out, "--format", layout, "--max-model-len", 16, *typed).status == 0
    assert cli("ingest", out, "--run", "again", *SMALL_OPTIONS).status == 0
    for name, sample in SAMPLES.items():
        loaded = [pickle.loads((out / file.format(name)).read_bytes()) for file in FILES[layout]]
        np.testing.assert_array_equal(np.squeeze(loaded), sample.table(dtype), strict=True)
        sample.check(lake.run("again").get(name), tokens=False)


def test_expert_255_is_told_from_the_padding(lake, cli, tmp_path):
    sample = Sample.make(shape=ModelShape(2, 256, 1))
    sample.experts[:] = 255
    stored(lake.create_run("r", sample.shape), sample.vllm("a"))
    options = "export", "--run", "r", "-o", tmp_path / "out", "--format", "fastdeploy-flat"
    assert "uint8 cannot hold 256 experts" in cli(*options, "--dtype", "uint8").err
    cli(*options)
    assert pickle.loads((tmp_path / "out" / "a.pdtensor").read_bytes())[0, :, 0].tolist() == [255] * 8 + [65535]


def test_an_id_never_steers_a_path(run, cli, tmp_path):
    names = ["..", "../up", "a/b", "a%2Fb", "é" * 300]
    for name in names:
        stored(run, Sample.make().vllm(name))
    result = cli("export", "--run", "r", "-o", tmp_path / "out" / "in", "--format", "fastdeploy-fused")
    assert result.status == 0 and result.err.count("cannot name a file") == 4
    assert [file.parent.parent for file in tmp_path.rglob("*.pdtensor")] == [tmp_path / "out" / "in"] * len(names)


def test_a_conflict_is_left_out_and_reported(filled, cli, tmp_path):
    with filled.writer() as writer:
        writer.append("d:0:0:0", [1, 2], Sample.make().experts[:1])
    result = cli("export", "--run", "r", "-o", tmp_path / "out.npz")
    assert result.status == 1 and "'d:0:0:0'" in result.err
    with np.load(tmp_path / "out.npz") as data:
        assert data["request_ids"].tolist() == list(SAMPLES)[1:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", "7"], "no requests that match"),
        (["--steps", "1..2"], "--steps takes"),
        (["--request", "nobody"], "no request 'nobody'"),
        (["--format", "fastdeploy-flat", "--max-model-len", "7"], "the longest request has 9 tokens"),
    ],
)
def test_a_refused_export_writes_nothing(filled, cli, tmp_path, options, cause):
    result = cli("export", "--run", "r", "-o", tmp_path / "out", *options)
    assert result.status == 1 and cause in result.err
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_full_to_the_models_length_goes_back_out_as_it_came(run, cli, tmp_path):
    table = Sample.make().table(length=8)
    (tmp_path / "a.pdtensor").write_bytes(pickle.dumps(table, protocol=4))
    assert cli("ingest", tmp_path / "a.pdtensor", "--run", "r").status == 0
    options = "--format", "fastdeploy-flat", "--max-model-len", 8
    assert cli("export", "--run", "r", "-o", tmp_path / "out", *options).status == 0
    np.testing.assert_array_equal(pickle.loads((tmp_path / "out" / "a.pdtensor").read_bytes()), table)


def test_a_url_is_not_taken_for_a_folder(filled, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("export", "--run", "r", "-o", "s3://bucket/out.npz")
    assert result.status == 1 and "not a URL" in result.err
    assert not (tmp_path / "s3:").exists()


def test_a_pipe_or_a_link_is_never_replaced(filled, cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = cli("export", "--run", "r", "-o", tmp_path / "pipe")
    assert result.status == 1 and "not a regular file" in result.err and (tmp_path / "pipe").is_fifo()
    (tmp_path / "link").symlink_to(tmp_path / "out.npz")
    assert cli("export", "--run", "r", "-o", tmp_path / "link").status == 0
    assert (tmp_path / "link").is_symlink() and (tmp_path / "out.npz").is_file()


@pytest.mark.skipif(not os.environ.get("ROUTELAKE_PADDLE_PYTHON"), reason="set ROUTELAKE_PADDLE_PYTHON to run Paddle")
def test_the_real_paddle_loads_what_is_exported(filled, cli, tmp_path):
    name, expected = "d:1:0:0", {}
    for layout in FILES:
        for dtype in ("uint8", "uint16", "int32"):
            out = tmp_path / layout / dtype
            cli("export", "--run", "r", "-o", out, "--format", layout, "--max-model-len", 16, "--dtype", dtype)
            table = SAMPLES[name].table(dtype)
            files = [str(out / file.format(name)) for file in FILES[layout]]
            expected |= dict(zip(files, table if len(files) > 1 else [table], strict=True))
    script = "import sys, numpy, paddle\nfor file in sys.argv[1:]: numpy.save(file, paddle.load(file).numpy())"
    subprocess.run([os.environ["ROUTELAKE_PADDLE_PYTHON"], "-c", script, *expected], check=True, timeout=300)
    for file, table in expected.items():
        np.testing.assert_array_equal(np.load(f"{file}.npy"), table, strict=True)


def test_an_export_that_outlasts_its_files_keeps_each_request_as_long_as_it_was_selected(tmp_path):
    lake = routelake.Lake(tmp_path / "lake")
    run = lake.create_run("run", common.SHAPE, buckets=1)
    written = [common.put(run, name, seed=seed) for seed, name in enumerate("ab")]
    selection = select(run)
    common.put(run, "a", 9, start=5)
    run.compact()
    lake.gc(grace=0)
    write_npz(selection, tmp_path / "out.npz", lambda _: None)
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["offsets"].tolist() == [0, 6, 12]
        np.testing.assert_array_equal(arrays["experts"].reshape(2, 6, 3, 2)[:, :5], written)
