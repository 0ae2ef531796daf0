"""Small runs, and what can befall the one that is named "bad"."""

import json

import numpy as np

from tests.lake.common import SHAPE, files_in, flip, rows, tokens


def write(lake, name, compacted=False):
    """Two steps, each with a request of two turns."""
    run = lake.create_run(name, SHAPE, buckets=1)
    for step in range(2):
        with run.writer() as writer:
            for length in (20, 40):
                experts = rows(39, seed=step)[: length - 1].copy()
                experts[3] = -1
                logprobs = -np.arange(length - 10.0)
                options = {"step": step, "policy_version": step, "prompt_tokens": 10, "logprobs": logprobs}
                writer.append(f"r{step}", tokens(length), experts, **options)
            writer.log(step, loss=1)
    if compacted:
        run.compact()
        lake.gc(grace=0)
    return run


def cut_files(lake, folder):
    for file in files_in(folder, "tokens/run=bad") + files_in(folder, "expert_load/run=bad"):
        file.write_bytes(b"")


def flip_commit(lake, folder):
    flip(min(folder.glob("commits/run=bad/*/*.parquet")), 50)


def upgrade(lake, folder):
    manifest = folder / "runs/run=bad/run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 999}))


def flip_entries(lake, folder):
    flip(files_in(folder, "checkpoints/run=bad")[0], 50)


def delete(lake, folder):
    lake.delete_run("bad")
    lake.gc(grace=0)


# What happens, to a compacted run or not, and whether after connecting.
FAULTS = {
    "damaged commit": (flip_commit, False, False, "is damaged"),
    "newer format": (upgrade, False, False, "999"),
    "damaged checkpoint": (flip_entries, True, True, "is damaged"),
    "deleted": (delete, True, True, "was deleted"),
}
