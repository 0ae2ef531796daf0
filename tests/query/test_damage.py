"""Damage gives the right answer or an error that names the file, and a bad run costs only itself."""

import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest

import routelake
from routelake.query import reference
from tests.lake.common import files_in, flip
from tests.query.faults import FAULTS, cut_files, delete, write

OF_RUN = [
    "SELECT layer, slot, expert, count(*), sum(token_id), sum(position) FROM routing WHERE run = $run GROUP BY ALL",
    "SELECT request_id, position, token_id, logprob, policy_version, valid FROM tokens WHERE run = $run",
    "SELECT step, layer, expert, sum(tokens) FROM expert_load WHERE run = $run GROUP BY ALL",
    "SELECT request_id, status, tokens FROM requests WHERE run = $run",
]


def ask(connection, query, run):
    return sorted(connection.execute(query, {"run": run}).fetchall(), key=repr)


@pytest.mark.parametrize(
    ("area", "compacted"),
    [("tokens", False), ("expert_load", False), ("commits", False), ("commits", True), ("checkpoints", True)],
)
def test_damage_gives_the_right_answer_or_names_the_file(tmp_path, area, compacted):
    lake = routelake.Lake(tmp_path)
    write(lake, "r", compacted)
    connection = routelake.connect(lake)
    truth = [ask(connection, query, "r") for query in OF_RUN]
    file = max(files_in(tmp_path, area), key=lambda path: ("checkpoint" in path.name, path.stat().st_size))
    whole, refusals = file.read_bytes(), 0
    offsets = np.linspace(4, len(whole) // 3, 8 if area == "tokens" else 1, dtype=int).tolist()
    harms = [lambda at=at: flip(file, at, at % 8) for at in [*offsets, -100, -8]]
    for harm in [*harms, lambda: file.write_bytes(whole[:20] + whole[70:])]:
        file.write_bytes(whole)
        harm()
        connection = routelake.connect(lake)
        for query, expected in zip(OF_RUN, truth, strict=True):
            try:
                assert ask(connection, query.replace("run = $run", "$run NOTNULL"), "r") == expected
            except duckdb.Error as error:
                assert str(file) in str(error)
                refusals += 1
    assert (refusals == 0) == (area == "expert_load")  # a rollup is counted again from the tokens


def test_the_token_files_of_the_first_release_are_verified(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "lake" / "data" / "version-1", tmp_path / "lake")
    query = "SELECT sum(expert), sum(token_id) FROM routing"
    assert routelake.connect(tmp_path / "lake").sql(query).fetchall()[0][0] > 0
    [(key,)] = routelake.connect(tmp_path / "lake").sql("SELECT min(file) FROM segments").fetchall()
    data = (file := tmp_path / "lake" / key).read_bytes()
    flip(file, len(data) - 8 - int.from_bytes(data[-8:-4], "little") - 2)  # in the last layer's last page
    with pytest.raises(duckdb.Error, match=f"{file.name} is damaged: column layer_"):
        routelake.connect(tmp_path / "lake").sql(query).fetchall()


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    """A bad run between two healthy ones, by whether it is compacted, and what each view shows of the healthy ones."""
    folders = {compacted: tmp_path_factory.mktemp("three") for compacted in (False, True)}
    for compacted, folder in folders.items():
        for name in ("a", "bad", "healthy"):
            write(routelake.Lake(folder), name, compacted and name == "bad")
    return folders


@pytest.fixture
def spoilt(lakes, tmp_path):
    def connect(fault, compacted, later):
        shutil.copytree(lakes[compacted], folder := tmp_path / "lake", dirs_exist_ok=True)
        lake = routelake.Lake(folder)
        connection = later and routelake.connect(lake)
        fault(lake, folder)
        return connection or routelake.connect(lake)

    return connect


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_run_costs_only_itself_and_fails_the_queries_that_name_it(lakes, spoilt, caplog, name):
    fault, compacted, later, cause = FAULTS[name]
    whole, connection = routelake.connect(lakes[compacted]), spoilt(fault, compacted, later)
    for view in reference.views(whole):
        counts = f"SELECT run, count(*) FROM {view} WHERE {{}} GROUP BY run ORDER BY run"
        expected = whole.sql(counts.format("run <> 'bad'")).fetchall()
        assert len(expected) == 2 * (view != "conflicts")
        assert connection.sql(counts.format("true")).fetchall() == expected
        with pytest.raises(duckdb.Error, match=f"run 'bad' cannot be read: .*{cause}"):
            connection.execute(counts.format("run = ?"), ["bad"]).fetchall()
    assert connection.sql("SELECT count(*) FROM steps JOIN runs USING (run)").fetchall() == [(4,)]
    assert len(connection.sql("FROM expert_totals('healthy')").fetchall()) == 24
    for query in ("expert_totals('bad')", "requests WHERE run IN ('a', 'bad') AND step = 7", "drift('a', 'bad')"):
        with pytest.raises(duckdb.Error, match="run 'bad' cannot be read"):
            connection.sql(f"SELECT count(*) FROM {query}").fetchall()
    [warning] = caplog.messages
    assert warning.startswith("run 'bad' is left out: ") and cause in warning


@pytest.mark.parametrize("name", ["a", "healthy"])
def test_the_first_and_the_last_run_fail_their_queries_too(spoilt, name):
    connection = spoilt(lambda lake, folder: flip(files_in(folder, f"commits/run={name}")[0], 50), False, False)
    for view in reference.views(connection):
        assert len(connection.sql(f"SELECT DISTINCT run FROM {view}").fetchall()) == 2 * (view != "conflicts")
        with pytest.raises(duckdb.Error, match=f"run '{name}' cannot be read"):
            connection.sql(f"FROM {view} WHERE run = '{name}'").fetchall()


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("view", ["runs", "routing", "alerts"])
def test_the_query_that_finds_a_run_deleted_passes_over_it_unless_it_names_it(spoilt, tmp_path, view, compacted):
    found = spoilt(delete, compacted, True).sql(f"SELECT DISTINCT run FROM {view} WHERE run > 'a'").fetchall()
    assert ("healthy",) in found
    shutil.rmtree(tmp_path / "lake")
    if compacted or view != "runs":  # else the connection holds all that it needs
        with pytest.raises(duckdb.Error, match="run 'bad' was deleted"):
            spoilt(delete, compacted, True).sql(f"FROM {view} WHERE run = 'bad'").fetchall()


def test_damaged_tokens_do_not_fail_the_queries_of_other_runs(spoilt):
    connection = spoilt(cut_files, False, False)
    for run in ("a", "healthy"):
        for query in OF_RUN:
            assert ask(connection, query, run)
        assert ask(connection, "FROM alerts WHERE run = $run", run)


def test_a_connection_that_gc_has_overtaken_says_so_and_leaves_no_run_out(lakes, spoilt):
    def compact_again(lake, folder):
        write(lake, "bad", compacted=True)

    connection = spoilt(compact_again, True, True)
    assert ask(connection, OF_RUN[0], "healthy")
    for view in ("runs", "routing"):
        with pytest.raises(duckdb.Error, match="compacted after this connection was made, so connect again"):
            connection.sql(f"FROM {view}").fetchall()


@pytest.mark.parametrize("name", ["damaged commit", "newer format", "damaged checkpoint"])
def test_the_commands_warn_of_a_bad_run_and_fail_if_it_is_named(spoilt, tmp_path, routelake_cli, name):
    fault, compacted, _, cause = FAULTS[name]
    spoilt(fault, compacted, True)
    for command, *rest in (["runs"], ["stats"], ["sql", "SELECT DISTINCT run FROM requests"]):
        status, out, err = routelake_cli(command, tmp_path / "lake", *rest)
        assert status == 0 and "healthy" in out and not re.search(r"\bbad\b", out)
        assert err.startswith("routelake: warning: run 'bad' is left out: ") and cause in err and err.count("\n") == 1
    for command, *rest in (["runs", "--run", "bad"], ["stats", "--run", "bad"], ["sql", "FROM runs WHERE run = 'bad'"]):
        status, out, err = routelake_cli(command, tmp_path / "lake", *rest)
        assert (status, out) == (1, "") and cause in err.splitlines()[-1]


def test_scans_and_exports_name_a_damaged_file(spoilt, tmp_path, routelake_cli):
    spoilt(cut_files, False, True)
    export = ["export", "--format", "eplb", "-o", tmp_path / "load.npy"]
    for command, *rest in (["coactivation"], ["compare", "--other", "a"], export, [*export, "--prefix", "r"]):
        status, out, err = routelake_cli(command, tmp_path / "lake", "--run", "bad", *rest)
        assert (status, out) == (1, "") and re.fullmatch(r"routelake: .*/tokens/run=bad/.* is damaged: .*\n", err)
