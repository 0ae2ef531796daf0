"""The data of the SQL and dashboard benchmarks: 200 steps of rollouts drawn from the Granite trace.

A benchmark writes those that it needs and does not find (4.5 GB in all, a few minutes):

- lists.parquet: the routing as `list<list<uint8>>`, a row group for each step.
- counts.parquet: the same routing as a count for each step, layer and expert.
- compacted: a lake with the same routing.
- resent-10-no-deletes: an uncompacted lake with the same routing in the end. 10% of the requests came in two turns, of
  which the second resent the whole history.
- resent-10, resent-1: the same with that percentage, and 1% more requests were written and then deleted.
"""

import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import routelake
from benchmarks import common

RUN = "bench"
STEPS, TOKENS_PER_STEP = 200, 50_000
DELETED_SHARE = 0.01


@dataclass(frozen=True)
class Rollout:
    token_ids: np.ndarray
    experts: np.ndarray
    prompt_tokens: int
    group: str
    labels: dict[str, str]


def read_trace() -> list[Rollout]:
    return [Rollout(**rollout) for rollout in common.trace()]


def draw(trace: list[Rollout], step: int, num_tokens: int) -> Iterator[tuple[str, Rollout]]:
    """A step's requests. Each is a rollout of the trace."""
    random, number = np.random.default_rng(step), 0
    while num_tokens > 0:
        rollout = trace[random.integers(len(trace))]
        yield f"step-{step}/request-{number}", rollout
        num_tokens -= len(rollout.experts)
        number += 1


def write_lists(path: Path) -> None:
    trace = read_trace()
    schema = pa.schema(
        {
            "request_id": pa.string(),
            "step": pa.int32(),
            "position": pa.int32(),
            "token_id": pa.int32(),
            "experts": pa.list_(pa.list_(pa.uint8())),
        }
    )
    with pq.ParquetWriter(path, schema, compression="zstd", compression_level=1) as writer:
        for step in range(STEPS):
            ids, rollouts = zip(*draw(trace, step, TOKENS_PER_STEP), strict=True)
            rows = [len(rollout.experts) for rollout in rollouts]
            experts = pa.array(np.concatenate([rollout.experts for rollout in rollouts]).ravel())
            for size in (common.GRANITE.top_k, common.GRANITE.num_layers):
                experts = pa.ListArray.from_arrays(np.arange(0, len(experts) + 1, size, dtype=np.int32), experts)
            columns = [
                pa.array(ids).take(np.repeat(np.arange(len(ids)), rows)),
                np.full(sum(rows), step, np.int32),
                np.concatenate([np.arange(count, dtype=np.int32) for count in rows]),
                np.concatenate([rollout.token_ids[:-1] for rollout in rollouts]),
                experts,
            ]
            writer.write_table(pa.table(columns, schema=schema))


def write_counts(path: Path) -> None:
    trace, shape = read_trace(), common.GRANITE
    counts = np.zeros((STEPS, shape.num_layers * shape.num_experts), np.int64)
    layers = np.arange(shape.num_layers)[:, None] * shape.num_experts
    for step in range(STEPS):
        for _, rollout in draw(trace, step, TOKENS_PER_STEP):
            counts[step] += np.bincount((rollout.experts + layers).ravel(), minlength=counts.shape[1])
    counts = counts.reshape(STEPS, shape.num_layers, shape.num_experts)
    columns = [*counts.nonzero(), counts[counts > 0]]
    pq.write_table(pa.table(columns, ["step", "layer", "expert", "n"]), path, compression="zstd")


def write_compacted(path: Path) -> None:
    trace, run = read_trace(), _create(path)
    with run.writer() as writer:
        for step in range(STEPS):
            for request_id, rollout in draw(trace, step, TOKENS_PER_STEP):
                _append(writer, request_id, rollout, step)
            writer.flush()
    run.compact()
    routelake.Lake(path).gc(grace=0)


def write_uncompacted(path: Path, resent_share: float, deleted_share: float = DELETED_SHARE) -> None:
    trace, random, run, doomed = read_trace(), np.random.default_rng(0), _create(path), []
    with run.writer() as writer:
        for step in range(STEPS):
            later_turns = []
            for request_id, rollout in draw(trace, step, TOKENS_PER_STEP):
                if random.random() < deleted_share:
                    doomed.append(f"{request_id}-deleted")
                    _append(writer, doomed[-1], rollout, step)
                if random.random() < resent_share:
                    later_turns.append((request_id, rollout))
                    rows = max(len(rollout.experts) // 2, rollout.prompt_tokens)
                    rollout = replace(rollout, token_ids=rollout.token_ids[: rows + 1], experts=rollout.experts[:rows])
                _append(writer, request_id, rollout, step)
            writer.flush()
            for request_id, rollout in later_turns:
                _append(writer, request_id, rollout, step)
            writer.flush()
    if doomed:
        run.delete(doomed)


def _create(path: Path) -> routelake.Run:
    return routelake.Lake(path).create_run(RUN, common.GRANITE, ranked=True, rollup_labels=["domain"])


def _append(writer: routelake.Writer, request_id: str, rollout: Rollout, step: int) -> None:
    writer.append(
        request_id,
        rollout.token_ids,
        rollout.experts,
        prompt_tokens=rollout.prompt_tokens,
        step=step,
        policy_version=step,
        group=f"{step}/{rollout.group}",
        labels=rollout.labels,
    )
    writer.annotate(request_id, reward=len(rollout.experts) % 2)


def prepare(folder: Path, *names: str) -> list[Path]:
    writers: dict[str, Callable[[Path], None]] = {
        "compacted": write_compacted,
        "resent-1": partial(write_uncompacted, resent_share=0.01),
        "resent-10": partial(write_uncompacted, resent_share=0.1),
        "resent-10-no-deletes": partial(write_uncompacted, resent_share=0.1, deleted_share=0),
        "lists.parquet": write_lists,
        "counts.parquet": write_counts,
    }
    return [written(folder / name, writers[name]) for name in names]


def written(path: Path, write: Callable[[Path], None]) -> Path:
    """Write it, unless an earlier run of a benchmark has."""
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.part")
        shutil.rmtree(unfinished, ignore_errors=True)
        write(unfinished)
        unfinished.rename(path)
    return path
