"""Requests back out of the lake, as one `.npz` or as FastDeploy's files."""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from routelake.errors import InputError, NotFoundError, StorageError
from routelake.ingest.engines import fastdeploy
from routelake.ingest.files import pdtensor
from routelake.lake.internal import Snapshot, snapshot_of
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.query.conflicts import find as find_conflicts

Layout = Literal["fused", "flat", "layers"]
Advance = Callable[[int], None]  # is told of each number of requests done

_BATCH_BYTES = 32 << 20
_MAX_NAME_BYTES = 240  # with ".pdtensor", within the 255 of most file systems


@dataclass(frozen=True)
class Selection:
    snapshot: Snapshot
    requests: pa.Table  # rows of `Snapshot.requests`, less the conflicts
    conflicts: tuple[str, ...]

    def batches(self) -> Iterator[list[str]]:
        """Request ids, as many at a time as may be held in memory."""
        shape = self.snapshot.manifest.shape
        token_bytes = shape.num_moe_layers * shape.top_k * shape.dtype.itemsize + 32
        batch_of = np.cumsum(self.requests["tokens"].to_numpy(), dtype=np.int64) * token_bytes // _BATCH_BYTES
        ids = np.array(self.requests["request_id"].to_pylist(), object)
        for batch in np.split(ids, np.flatnonzero(np.diff(batch_of)) + 1):
            yield batch.tolist()

    def get_many(self, request_ids: list[str]) -> list[Routing]:
        """As long as they were when selected. An export that outlasts gc's grace period reads a newer snapshot."""
        lengths = [self._lengths[request_id] for request_id in request_ids]
        routings = self.snapshot.get_many(request_ids, positions=list(map(slice, lengths)))
        for routing, length in zip(routings, lengths, strict=True):
            if routing.num_tokens < length:
                raise NotFoundError(f"request {routing.request_id!r} was deleted during the export")
        return routings

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return dict(zip(*self.requests.select(["request_id", "tokens"]).to_pydict().values(), strict=True))

    def read(self, advance: Advance) -> Iterator[Routing]:
        for batch in self.batches():
            yield from self.get_many(batch)
            advance(len(batch))


def select(
    run: Run,
    request_ids: Sequence[str] = (),
    prefix: str | None = None,
    steps: Sequence[tuple[int, int]] = (),
    episodes: Sequence[str] = (),
) -> Selection:
    """The requests that pass every filter given. `steps` are ranges that include both ends."""
    snapshot = snapshot_of(run)
    requests = snapshot.lookup(request_ids)[1] if request_ids else snapshot.requests
    snapshot.require(request_ids, requests["request_id"].to_pylist())
    if prefix:
        requests = requests.filter(pc.starts_with(requests["request_id"], prefix))
    if episodes:
        requests = requests.filter(pc.is_in(requests["episode"], pa.array(episodes, pa.string())))
    if steps:
        step = requests["step"].fill_null(-1).to_numpy()
        requests = requests.filter(np.any([(first <= step) & (step <= last) for first, last in steps], axis=0))
    if not len(requests):
        raise NotFoundError(f"run {run.name!r} has no requests{' that match' if prefix or steps or episodes else ''}")
    joined = requests["request_id"].filter(requests["joined"]).to_pylist()
    conflicts = sorted(find_conflicts(snapshot, joined)["request_id"].to_pylist())
    sound = pc.invert(pc.is_in(requests["request_id"], pa.array(conflicts, pa.string())))
    return Selection(snapshot, requests.filter(sound), tuple(conflicts))


def write_npz(selection: Selection, path: Path, advance: Advance) -> None:
    """All requests end to end: request i has the rows `offsets[i]:offsets[i + 1]` of the per-token arrays."""
    shape, requests = selection.snapshot.manifest.shape, selection.requests
    offsets = np.cumsum([0, *requests["tokens"].to_pylist()], dtype=np.int64)
    by_request = {
        "request_ids": np.array(requests["request_id"].to_pylist(), str),
        "offsets": offsets,
        "steps": requests["step"].fill_null(-1).to_numpy(),
        "groups": np.array(requests["group_id"].fill_null("").to_pylist(), str),
        "complete": np.array(requests["complete"].to_pylist(), bool),
        "layers": np.array(shape.moe_layers, np.int64),
        "num_experts": np.array(shape.num_experts, np.int64),
    }
    by_token = {"token_ids": "i8", "valid": "?", "sampled": "?", "logprobs": "f4", "policy_version": "i8"}

    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive, ExitStack() as stack:

        def member(name: str, dtype: DTypeLike, *row_shape: int) -> IO[bytes]:
            opened = archive.open(f"{name}.npy", "w", force_zip64=True)
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (int(offsets[-1]), *row_shape)}
            np.lib.format.write_array_header_1_0(opened, header)
            return opened

        for name, values in by_request.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as opened:
                np.save(opened, values, allow_pickle=False)
        # A zip file takes one member at a time, so the narrow arrays wait on disk while the experts stream.
        waiting = {name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for name in by_token}
        with member("experts", shape.dtype, shape.num_moe_layers, shape.top_k) as opened:
            for routing in selection.read(advance):
                opened.write(routing.experts.tobytes())
                for name, code in by_token.items():
                    waiting[name].write(np.asarray(getattr(routing, name), code).tobytes())
        for name, code in by_token.items():
            with member(name, code) as opened:
                waiting[name].seek(0)
                shutil.copyfileobj(waiting[name], opened)


def write_fastdeploy(
    selection: Selection, folder: Path, layout: Layout, max_model_len: int | None, dtype: str | None, advance: Advance
) -> dict[str, str]:
    """A store directory as FastDeploy writes it. Returns the names of the requests whose id cannot name a file."""
    shape = selection.snapshot.manifest.shape
    longest = max(selection.requests["tokens"].to_pylist(), default=0)
    # The last token needs no row. A file that was full to the model's length came in with a token beyond it.
    if max_model_len is not None and max_model_len < longest - 1:
        raise InputError(f"--max-model-len is {max_model_len}, but the longest request has {longest} tokens")
    kind = np.dtype(dtype or f"u{fastdeploy.id_bytes(shape)}")
    if shape.num_experts > np.iinfo(kind).max:
        raise InputError(f"{kind} cannot hold {shape.num_experts} experts and the mark for a row without routing")
    renamed = {}
    for routing in selection.read(advance):
        name = _file_name(routing.request_id)
        if name != routing.request_id:
            renamed[routing.request_id] = name
        table = np.full((shape.num_moe_layers, max_model_len or longest, shape.top_k), np.array(-1).astype(kind))
        rows = np.flatnonzero(routing.valid[: table.shape[1]])
        table[:, rows] = routing.experts[rows].transpose(1, 0, 2)
        if layout == "layers":
            files = {folder / name / f"layer_{index}.pdtensor": layer for index, layer in enumerate(table)}
        else:
            files = {(folder / name if layout == "fused" else folder) / f"{name}.pdtensor": table}
        for path, array in files.items():
            with replacing(path) as file:
                file.write(pdtensor.dumps(array))
    return renamed


def _file_name(request_id: str) -> str:
    """The id itself, which a trainer will look for, unless it could steer a path."""
    encoded = request_id.encode()
    if len(encoded) <= _MAX_NAME_BYTES and not request_id.startswith(".") and not set(request_id) & set("/\\\0"):
        return request_id
    return f"{quote(request_id, safe=':#').replace('.', '%2E')[:200]}~{hashlib.sha256(encoded).hexdigest()[:16]}"


@contextmanager
def replacing(path: Path) -> Iterator[IO[Any]]:
    """A file that appears whole or not at all."""
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.parent / f".{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():  # the rename would remove a pipe or a device
            raise StorageError(f"cannot write {path}: it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
