"""A run as two plain Parquet tables, which any tool reads rightly with a glob."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from routelake.errors import InputError, NotFoundError, StorageError
from routelake.export.requests import Advance, Selection
from routelake.lake.format.parquet import TIME, filled
from routelake.lake.format.segment import UNKNOWN
from routelake.lake.routing import Routing
from routelake.query import results
from routelake.query.computed_load import LoadFilter
from routelake.query.request_rows import winning_ranges

_TABLES = ("tokens", "requests")
_OURS = re.compile(r"routelake-\d+\.parquet")
_STAGE = ".routelake-partial"
_ROW_GROUPS_PER_FILE = 16
_REQUEST_COLUMNS = (
    *("run", "request_id", "step", "group_id", "labels", "annotations", "tokens", "routed_tokens", "finish_reason"),
    *("status", "policy_version", "segments", "captured_at", "attempt", "parent", "episode"),
)
_EXPERTS = pa.list_(pa.list_(pa.int16()))


def write_tables(selection: Selection, wanted: LoadFilter, folder: Path, advance: Advance) -> pa.Table:
    """Replace `folder`/tokens and `folder`/requests. Returns the requests that have a token that passes `wanted`."""
    if wanted.phase not in (None, "prompt", "response"):
        raise InputError(f"phase must be 'prompt' or 'response', not {wanted.phase!r}")
    snapshot, times = selection.snapshot, (_time(wanted.since), _time(wanted.until))
    exported: list[pa.Array] = []

    def row_groups() -> Iterator[pa.Table]:
        for request_ids in selection.batches():
            tokens = _tokens(selection, request_ids, wanted, times)
            advance(len(request_ids))
            if tokens is not None and len(tokens):
                exported.append(tokens["request_id"].unique())
                yield tokens

    with _replacing_tables(folder) as stage:
        _write_files(row_groups(), stage / "tokens")
        if not exported:
            raise NotFoundError(f"run {snapshot.manifest.name!r} has no tokens that match")
        requests = selection.requests.filter(pc.is_in(selection.requests["request_id"], pa.concat_arrays(exported)))
        _write_files(iter([_requests(snapshot.manifest.name, requests)]), stage / "requests")
    return requests


def _time(text: str | None) -> pa.Scalar | None:
    """As SQL reads it."""
    import duckdb

    if text is None:
        return None
    with results.our_errors(), duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return pa.scalar(connection.execute("SELECT epoch_us(?::TIMESTAMPTZ)", [text]).fetchall()[0][0], TIME)


def _requests(run: str, requests: pa.Table) -> pa.Table:
    """As in the view of this name."""
    columns = {"run": pa.repeat(run, len(requests)), "status": pc.if_else(requests["complete"], "complete", "open")}
    return pa.table({name: columns[name] if name in columns else requests[name] for name in _REQUEST_COLUMNS})


def _tokens(
    selection: Selection, request_ids: list[str], wanted: LoadFilter, times: tuple[pa.Scalar | None, pa.Scalar | None]
) -> pa.Table | None:
    snapshot = selection.snapshot
    ranges = winning_ranges(*snapshot.lookup(request_ids))
    passes = _passes(ranges, wanted, *times)
    needed = pc.is_in(ranges["request_id"], ranges["request_id"].filter(passes).combine_chunks())
    ranges, passes = ranges.filter(needed), passes[needed.to_numpy()]
    if not len(ranges):
        return None
    routings = selection.get_many(ranges["request_id"].unique().to_pylist())
    range_of = np.repeat(np.arange(len(ranges)), pc.subtract(ranges["stop"], ranges["start"]).to_numpy())

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate([getattr(routing, name) for routing in routings])

    position = np.concatenate([np.arange(len(routing.valid), dtype=np.int32) for routing in routings])
    token_ids, versions, logprobs, valid = map(joined, ("token_ids", "policy_version", "logprobs", "valid"))
    columns = {
        "run": pa.repeat(snapshot.manifest.name, len(position)),
        "request_id": ranges["request_id"].take(range_of),
        "step": ranges["step"].take(range_of),
        "position": position,
        "token_id": pa.array(token_ids.astype(np.int32), mask=token_ids == UNKNOWN),
        "phase": pc.if_else(joined("sampled"), "response", "prompt"),
        "policy_version": pa.array(versions, mask=versions == UNKNOWN),
        "logprob": pa.array(logprobs, mask=np.isnan(logprobs)),
        "valid": valid,
        "cached": valid & (position < filled(ranges["cached_tokens"], 0)[range_of]),
        **_experts(routings, valid),
        **{name: ranges[name].take(range_of) for name in ("attempt", "parent", "episode")},
    }
    keep = passes[range_of] & (wanted.policy_version is None or versions == wanted.policy_version)
    return pa.table(columns) if keep.all() else pa.table(columns).filter(keep)


def _passes(
    ranges: pa.Table, wanted: LoadFilter, since: pa.Scalar | None, until: pa.Scalar | None
) -> NDArray[np.bool_]:
    tests = [pc.equal(pc.map_lookup(ranges["labels"], name, "first"), value) for name, value in wanted.labels.items()]
    for name, compare, value in (
        ("phase", pc.equal, wanted.phase),
        ("source", pc.equal, wanted.source),
        ("captured_at", pc.greater_equal, since),
        ("captured_at", pc.less, until),
    ):
        if value is not None:
            tests.append(compare(ranges[name], value))
    return np.asarray(np.all([np.ones(len(ranges), bool), *(filled(test, False) for test in tests)], axis=0))


def _experts(routings: list[Routing], valid: NDArray[np.bool_]) -> dict[str, pa.Array]:
    """Both are NULL for a token without routing. The ids are signed, which every reader of Parquet takes."""
    layers, top_k = np.array(routings[0].layers, np.int32), routings[0].shape.top_k
    ids = np.concatenate([routing.experts[routing.valid].ravel() for routing in routings], dtype=np.int16)
    by_layer = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, top_k, dtype=np.int32), ids)
    offsets, absent = (np.cumsum([0, *valid]) * len(layers)).astype(np.int32), pa.array(~valid)
    return {
        "layers": pa.ListArray.from_arrays(offsets, np.tile(layers, valid.sum()), mask=absent),
        "experts": pa.ListArray.from_arrays(offsets, by_layer, _EXPERTS, mask=absent),
    }


def _write_files(row_groups: Iterator[pa.Table], folder: Path) -> None:
    """Without their suffix, so that no glob finds what a killed export leaves."""
    folder.mkdir(parents=True)
    for number, together in groupby(enumerate(row_groups), lambda each: each[0] // _ROW_GROUPS_PER_FILE):
        _, table = next(together)
        with pq.ParquetWriter(folder / f"routelake-{number:05}", table.schema, compression="zstd") as writer:
            writer.write_table(table)
            for _, table in together:  # noqa: B031
                writer.write_table(table)


@contextmanager
def _replacing_tables(folder: Path) -> Iterator[Path]:
    """An earlier export stays until the new one is whole. Then each table is replaced at once."""
    stage = folder / f"{_STAGE}-{os.getpid()}"
    try:
        for table in filter(Path.exists, (folder / name for name in _TABLES)):
            if foreign := next((path for path in table.iterdir() if not _OURS.fullmatch(path.name)), None):
                raise InputError(f"{foreign} is not from an export, and a glob would count it: choose another folder")
        for abandoned in folder.glob(f"{_STAGE}-*"):
            shutil.rmtree(abandoned)
        try:
            yield stage
            for file in list(stage.glob("*/*")):
                file.rename(file.with_suffix(".parquet"))
            for name in _TABLES:
                if (folder / name).exists():
                    (folder / name).rename(stage / f"old-{name}")
            for name in _TABLES:
                (stage / name).rename(folder / name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {folder}: {error.strerror or error}") from error
