"""fsspec's stores: asynchronous ones, and those whose files show before their bytes do."""

import multiprocessing
import os
import pickle
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper

import routelake
from routelake import StorageError
from routelake.lake.store import open_store
from tests.lake.common import SHAPE, files_in, put, rows, tokens

LOCAL = fsspec.filesystem("file", auto_mkdir=True)


class AsyncFolder(AsyncFileSystem):
    protocol, root_marker = "async-folder", "/"

    async def _ls(self, path, detail=True, **_):
        return LOCAL.ls(path, detail)

    async def _cat_file(self, path, start=None, end=None, **_):
        return LOCAL.cat_file(path, start, end)


class Streaming(fsspec.AbstractFileSystem):
    """It writes half a file, calls `midway`, and writes the rest."""

    protocol, root_marker = "streaming", "/"
    midway = staticmethod(lambda path: None)
    ls, info, cat_file, rm_file = LOCAL.ls, LOCAL.info, LOCAL.cat_file, LOCAL.rm_file
    modified, makedirs = LOCAL.modified, LOCAL.makedirs

    def pipe_file(self, path, value, mode="overwrite", **_):
        with open(path, "xb" if mode == "create" else "wb", buffering=0) as file:
            file.write(value[: len(value) // 2])
            Streaming.midway(path)
            file.write(value[len(value) // 2 :])


class Renaming(Streaming):
    protocol = "renaming"

    def mv(self, source, target, **_):
        if not os.path.exists(target):  # as WebHDFS, which says nothing otherwise
            os.rename(source, target)


class Overwriting(Streaming):
    protocol = "overwriting"

    def pipe_file(self, path, value, **_):
        super().pipe_file(path, value)


class LikeHdfs(ArrowFSWrapper):
    """fsspec's HDFS is this class, around another of Arrow's file systems."""

    protocol = "like-hdfs"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


for kind in (LikeHdfs, AsyncFolder, Streaming, Renaming, Overwriting):
    fsspec.register_implementation(kind.protocol, kind, clobber=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("protocol", ["async-folder", "streaming"])
def test_a_run_works_after_a_fork_in_the_middle_of_a_call_and_after_a_pickle(protocol, tmp_path):
    def read():
        assert run.get("a").num_tokens == 6

    put(routelake.Lake(tmp_path).create_run("run", SHAPE), "a")
    run = pickle.loads(pickle.dumps(routelake.Lake(f"{protocol}://{tmp_path}").run("run")))
    read()
    worker = multiprocessing.get_context("fork").Process(target=read)
    with run._store._guard():
        worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


def test_where_files_can_be_renamed_none_shows_before_it_is_whole(tmp_path, monkeypatch):
    unfinished = []
    monkeypatch.setattr(Streaming, "midway", lambda path: unfinished.append(Path(path).suffix))
    run = routelake.Lake(f"renaming://{tmp_path}").create_run("run", SHAPE)
    put(run, "a")
    assert (set(unfinished), run.verify().ok) == ({".tmp"}, True)
    assert not list(tmp_path.rglob("*.tmp"))


def test_ranges_are_read_through_fsspecs_wrapper_for_hdfs(tmp_path):
    store = open_store(f"like-hdfs://{tmp_path}")
    assert [store.put_if_absent("folder/key", data) for data in (b"0123456789", b"other")] == [True, False]
    assert [store.get("folder/key", span) for span in ((0, 2), (8, 12))] == [b"01", b"89"]


def test_a_rename_that_loses_a_race_is_not_a_success(tmp_path, monkeypatch):
    def after_a_rival(self, source, target):
        Path(target).write_bytes(b"theirs")
        rename(self, source, target)

    store, rename = open_store(f"renaming://{tmp_path}"), Renaming.mv
    assert store.put_if_absent("folder/first", b"ours")
    monkeypatch.setattr(Renaming, "mv", after_a_rival)
    assert (store.put_if_absent("folder/key", b"ours"), store.get("folder/key")) == (False, b"theirs")


@pytest.mark.parametrize("protocol", ["streaming", "renaming"])
def test_a_commit_that_was_cut_short_is_whole_after_the_retry(protocol, tmp_path, monkeypatch):
    def hang_up(path):
        if "/commits/" in path:
            raise ConnectionResetError

    run = routelake.Lake(f"{protocol}://{tmp_path}/lake").create_run("run", SHAPE)
    with run.writer() as writer, monkeypatch.context() as patch:
        patch.setattr(Streaming, "midway", hang_up)
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError):
            writer.flush()
    assert all(path.read_bytes().endswith(b"PAR1") for path in files_in(tmp_path / "lake", "commits"))
    assert len(run.segments("a")) == 1


def test_a_store_that_overwrites_is_refused_and_left_empty(tmp_path, routelake_cli):
    with pytest.raises(StorageError, match="has no conditional put"):
        routelake.Lake(f"overwriting://{tmp_path}").create_run("run", SHAPE)
    assert (routelake_cli("check", f"overwriting://{tmp_path}").status, files_in(tmp_path)) == (1, [])
