"""What the lake in data/version-2 holds, and how it was written. Every release must open it: never write it again."""

import shutil
from dataclasses import replace
from pathlib import Path

import routelake
from routelake.lake.upkeep.passes import RunUpkeep, Settings
from routelake.lake.upkeep.retention import Retention
from routelake.lake.write import exit_flush
from tests.lake import oracle, version_1
from tests.lake.version_1 import EXPIRED

FOLDER = Path(__file__).parent / "data" / "version-2"
SHAPE = version_1.SHAPES["narrow"]


def turn(step, stop, start=0, **changes):
    return replace(version_1.turn("narrow", step, stop, start), **changes)


def sample(number, **changes):
    """With the same 72 rows as the others, and then its own."""
    rows = turn(1, 73).rows + turn(number + 2, 78, start=72).rows
    return turn(1, 78, rows=rows, **changes)


def child(step, parent, segments, start):
    token_ids = (*segments[-1].token_ids[:start], 7, 8, 9, step)
    history = tuple(oracle.merged(segments)[:start])
    return turn(step, start + 4, start, token_ids=token_ids, parent=parent, inherited=history)


WITH_LOGPROBS = {"logprobs": (-0.25,) * 78}
NO_LOGPROBS = [{"logprobs": (None,) * stop, "prompt_tokens": 2} for stop in (70, 75)]
KEPT = {
    "sample-0": [sample(0, **WITH_LOGPROBS)],
    "sample-1": [sample(1)],
    "resent": [turn(1, 70, final=False, **NO_LOGPROBS[0]), turn(2, 75, **NO_LOGPROBS[1])],
    "bound": [child(2, "sample-0", [sample(0, **WITH_LOGPROBS)], 74)],
}
PAUSED, MOTHER = turn(2, 5, final=False), [turn(4, 6)]
ORPHAN = [child(5, "mother", MOTHER, 4)]
FIRST = KEPT | {"paused": [PAUSED, turn(3, 9, start=4)], "redone": [turn(3, 6)], "abandoned": [turn(4, 5)]}
SECOND = KEPT | {"paused": [PAUSED, turn(4, 8, start=4)], "redone": [turn(4, 7)], "too far": [turn(6, 5)]}
LATE = {
    "orphan": ORPHAN,
    "grandchild": [child(6, "orphan", ORPHAN, 6)],
    "sample-2": [sample(2)],
    "sample-3": [sample(3)],
}
THIRD = {name: segments for name, segments in SECOND.items() if name != "too far"} | LATE
METRICS = [(0, 1, "loss", 0.5), (1, 3, "loss", 0.25), (2, 5, "kl", 0.125)]  # attempt, step, name, value

NARROW = version_1.REQUESTS["narrow"]
# By run, the requests as each attempt left them.
VIEWS = {
    "job": [FIRST | {"straggler": [turn(5, 4)]}, SECOND, THIRD],
    "narrow": [NARROW, {"folded": NARROW["folded"], "continued": NARROW["continued"][:1], "rewritten": [turn(4, 5)]}],
}


def append(writer, requests, **keywords):
    for request_id, segments in requests.items():
        for segment in segments:
            segment.append_to(writer, request_id, SHAPE, **keywords)
    writer.flush()


def write(folder):
    """`narrow` is version 1's run, upgraded and rewound. `job` has a checkpoint of two parts, and commits after it."""
    shutil.copytree(version_1.FOLDER, folder, ignore=shutil.ignore_patterns("run=wide"))
    lake = routelake.Lake(folder)
    run = lake.create_run("job", SHAPE, buckets=1, share_prefixes=True)
    with run.writer(source="fixture") as writer:
        append(writer, EXPIRED | {"dropped": [turn(1, 4)]} | FIRST, episode="episode")
        writer.annotate("redone", reward=0)
        for _ in range(400):  # so that the first part is too large to be merged with the second
            writer.annotate("unrouted", reward=1)
        writer.log(1, loss=0.5)
        writer.log(3, loss=0.75)
        writer.flush()
        run.finish()
        run.compact(keep_steps=4)
        run.rewind(3, launch="second")
        append(writer, {"straggler": VIEWS["job"][0]["straggler"]})
    with run.writer() as writer:
        append(writer, {name: SECOND[name][-1:] for name in ("paused", "redone", "too far")})
        writer.log(3, loss=0.25)
    run.delete(["dropped"])
    RunUpkeep(run._store, run._manifest, Settings(Retention(), grace=0, every=None)).tend()
    lake.gc("job", grace=0)
    run.finish()
    run.rewind(5)
    writer = run.writer()  # it stays open, with a hold
    writer.log(5, kl=0.125)
    append(writer, {"mother": MOTHER, "sample-2": LATE["sample-2"]})
    append(writer, {name: LATE[name] for name in ("orphan", "grandchild", "sample-3")})
    run.delete(["mother"])
    writer._queue.halt()
    exit_flush.forget(writer._queue)

    (run := lake.run("narrow")).upgrade()
    run.rewind(3)
    with run.writer() as writer:
        append(writer, {"rewritten": VIEWS["narrow"][1]["rewritten"]})
