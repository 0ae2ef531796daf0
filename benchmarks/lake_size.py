"""Bytes for each token of the real trace: all that a lake holds after one flush, against plain zstd."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import routelake
from benchmarks.common import GRANITE, save, trace

ZSTD_LEVELS = (1, 3, 19)  # the lake's, zstd's default, and the highest that needs no extra memory


def lake_bytes(rollouts, **options):
    with tempfile.TemporaryDirectory() as folder:
        run = routelake.Lake(folder).create_run("trace", GRANITE, rollup_labels=["domain"], **options)
        with run.writer(batch_age=3600) as writer:
            for number, rollout in enumerate(rollouts):
                writer.append(f"request-{number}", **rollout, step=0, policy_version=0)
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def zstd_bytes(arrays, level):
    return sum(pa.Codec("zstd", level).compress(array.tobytes()).size for array in arrays)


def sizes(rollouts, keep_order):
    """The baselines hold the expert ids alone, as uint8: no token ids, no index and no rollup."""
    each = [rollout["experts"].astype(np.uint8) for rollout in rollouts]
    each = each if keep_order else [np.sort(experts) for experts in each]
    for buckets in (4, 1):
        yield f"lake, buckets={buckets}", lake_bytes(rollouts, buckets=buckets, keep_order=keep_order)
    yield "uncompressed", sum(experts.nbytes for experts in each)
    for level in ZSTD_LEVELS:
        yield f"zstd {level}, each request", zstd_bytes(each, level)
        yield f"zstd {level}, in bulk", zstd_bytes([np.concatenate(each)], level)


def main():
    rollouts = trace()
    tokens = sum(len(rollout["token_ids"]) for rollout in rollouts)
    rows = [
        {"what": what, "keep_order": keep_order, "bytes_per_token": size / tokens}
        for keep_order in (True, False)
        for what, size in sizes(rollouts, keep_order)
    ]
    save("lake_size", rows)


if __name__ == "__main__":
    main()
