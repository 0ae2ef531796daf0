"""All bytes in the lake for each token of the real trace, written in one flush."""

import tempfile
from pathlib import Path

import routelake
from benchmarks.common import GRANITE, save, trace


def main():
    rollouts, rows = trace(), []
    tokens = sum(len(rollout["token_ids"]) for rollout in rollouts)
    raw = GRANITE.num_layers * GRANITE.top_k
    for buckets in (1, 4):
        for keep_order in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                options = {"buckets": buckets, "keep_order": keep_order, "rollup_labels": ["domain"]}
                with routelake.Lake(folder).create_run("trace", GRANITE, **options).writer(batch_age=3600) as writer:
                    for number, rollout in enumerate(rollouts):
                        writer.append(f"request-{number}", **rollout, step=0, policy_version=0)
                size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            rows.append(
                {"buckets": buckets, "keep_order": keep_order, "bytes_per_token": size / tokens, "raw_uint8": raw}
            )
    save("lake_size", rows)


if __name__ == "__main__":
    main()
