"""`export --format parquet`, read with a glob by a DuckDB that knows nothing of routelake."""

import duckdb
import numpy as np
import pyarrow.dataset as ds
import pytest

import routelake
from routelake import ModelShape
from tests.lake.common import SHAPE, rows, tokens
from tests.query import granite
from tests.query.conftest import granite_lake, granite_sql  # noqa: F401


@pytest.fixture
def export(routelake_cli, tmp_path):
    return lambda lake, run, *options: routelake_cli(
        "export", lake, "--run", run, "--format", "parquet", "-o", tmp_path / "out", *options
    )


@pytest.fixture
def plain(tmp_path):
    def ask(query):
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            for table in ("tokens", "requests"):
                connection.read_parquet(f"{tmp_path}/out/{table}/*.parquet").create_view(table)
            return connection.sql(query).fetchall()

    return ask


def test_the_tables_hold_what_the_views_show(granite_lake, granite_sql, export, plain, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr("routelake.export.requests._BATCH_BYTES", 30_000)
    assert export(granite_lake, "grpo").status == 0
    assert len(list((tmp_path / "out" / "tokens").iterdir())) > 1
    for view in ("tokens", "requests"):
        query = f"SELECT {', '.join(granite_sql.view(view).columns)} FROM {view} WHERE run = 'grpo' ORDER BY ALL"
        assert plain(query) == granite_sql.sql(query).fetchall()
    table = ds.dataset(tmp_path / "out" / "tokens").to_table(filter=ds.field("request_id") == "request-4")
    expected = [row.tolist() if row[0, 0] >= 0 else None for row in granite.rollouts()[4].experts]
    assert table["experts"].to_pylist() == [*expected, None]


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        (["--steps", "1-2", "--phase", "response"], {"first_step": 1, "last_step": 2, "phase": "response"}),
        (["--label", "sample=1", "--source", "engine-1"], {"labels": {"sample": "1"}, "source": "engine-1"}),
        (["--policy-version", 1, "--since", "2020-01-01", "--until", "2999-01-01"], {"policy_version": 1}),
    ],
)
def test_filters_choose_the_tokens_and_their_requests(granite_lake, export, plain, options, filters):  # noqa: F811
    assert export(granite_lake, "grpo", *options).status == 0
    [(experts,)] = plain("SELECT list(experts) FROM tokens WHERE valid")
    assert np.array_equal(granite.routed_to(np.array(experts)).sum(axis=0), granite.load(**filters))
    chosen = sorted((each.request_id,) for each in granite.rollouts() if each.mask(**filters).any())
    assert plain("SELECT request_id FROM requests ORDER BY ALL") == chosen


def test_wide_ids_dense_layers_gaps_and_earlier_attempts(tmp_path, export, plain):
    run = routelake.Lake(tmp_path / "lake").create_run("r", ModelShape(3, 32_768, 2, moe_layers=[2]))
    with run.writer() as writer:
        writer.append("a", [5, 6, 7], [[[32_767, 0]]], start=1, step=1, episode="e")
        writer.append("b", [5, 6], [[[1, 2]]], step=1)
    run.rewind(0)
    assert "no requests" in export(tmp_path / "lake", "r").err
    assert "1 of them are not complete" in export(tmp_path / "lake", "r", "--attempt", 0, "--episode", "e").err
    assert plain("SELECT position, step, token_id, layers, experts, episode FROM tokens") == [
        (0, None, None, None, None, "e"),
        (1, 1, 6, [2], [[32_767, 0]], "e"),
        (2, 1, 7, None, None, "e"),
    ]


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path, export, plain, monkeypatch):
    monkeypatch.setattr("routelake.export.requests._BATCH_BYTES", 1)
    lake = tmp_path / "lake"
    with routelake.Lake(lake).create_run("r", SHAPE).writer() as writer:
        for step in range(20):
            writer.append(f"q{step}", tokens(10), rows(9), step=step)
    export(lake, "r")
    assert "no tokens that match" in export(lake, "r", "--source", "none").err
    assert plain("SELECT count(*) FROM tokens") == [(200,)]
    export(lake, "r", "--steps", "3")
    assert plain("SELECT count(*), (SELECT count(*) FROM requests) FROM tokens") == [(10, 1)]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["requests", "tokens"]
    (mine := tmp_path / "out" / "tokens" / "mine.parquet").write_text("mine")
    status, _, err = export(lake, "r")
    assert status == 1 and "mine.parquet is not from an export" in err and mine.exists()


def test_branches_and_shared_prompts_are_exported_whole(tmp_path, export, plain):
    run = routelake.Lake(tmp_path / "lake").create_run("r", SHAPE, share_prefixes=True)
    experts = {name: np.concatenate([rows(600), rows(9, seed=ord(name))]) for name in "abc"}
    with run.writer() as writer:
        for name in "ab":
            writer.append(name, tokens(610), experts[name], prompt_tokens=600, cached_tokens=600 * (name == "b"))
            writer.flush()
        writer.append("c", tokens(610), experts["c"][600:], start=600, parent="b")
    assert export(tmp_path / "lake", "r").status == 0
    found = plain("SELECT request_id, parent, list(experts ORDER BY position) FROM tokens WHERE valid GROUP BY ALL")
    assert sorted(found) == [(name, "b" if name == "c" else None, each.tolist()) for name, each in experts.items()]
