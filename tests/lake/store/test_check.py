from tests.lake.common import files_in


def test_each_real_store_passes(lake_url, routelake_cli):
    ended = routelake_cli("check", lake_url)
    assert (ended.status, ended.out.count("ok  "), ended.err) == (0, 10, "")


def test_it_leaves_a_folder_as_it_was(tmp_path, routelake_cli):
    (tmp_path / "mine").write_text("kept")
    routelake_cli("check", tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "mine"]


def test_a_place_that_cannot_be_written_is_named_once(tmp_path, routelake_cli):
    (tmp_path / "file").touch()
    ended = routelake_cli("check", tmp_path / "file")
    assert (ended.status, ended.out.count("\n"), len(files_in(tmp_path))) == (1, 1, 1)
    assert f"cannot write {tmp_path}/file" in ended.out
