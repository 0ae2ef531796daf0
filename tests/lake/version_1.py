"""What the lake in data/version-1 holds, and how it was written. Every release must open it: never write it again."""

from pathlib import Path

import routelake
from tests.lake import oracle

FOLDER = Path(__file__).parent / "data" / "version-1"
SHAPES = {"narrow": routelake.ModelShape(3, 8, 2, [1, 2]), "wide": routelake.ModelShape(1, 512, 5)}


def turn(run, version, stop, start=0, missing=(), final=True):
    shape = SHAPES[run]
    rows = (
        tuple(
            tuple((97 * version + 61 * position + layer + 3 * slot) % shape.num_experts for slot in range(shape.top_k))
            for layer in shape.moe_layers
        )
        for position in range(start, stop - 1)
    )
    return oracle.Written(
        token_ids=tuple(range(10, 10 + stop)),
        stop=stop,
        start=start,
        rows=tuple(None if position in missing else row for position, row in enumerate(rows, start)),
        prompt_tokens=stop - 3,
        cached_tokens=1,
        logprobs=(None,) * (stop - 3) + (-0.5, -1.0, -version / 4),
        step=version,
        version=version,
        final=final,
    )


EXPIRED = {"old": [turn("narrow", 0, 6)]}
REQUESTS = {
    "narrow": {
        "folded": [turn("narrow", 1, 5), turn("narrow", 2, 11)],
        "continued": [turn("narrow", 2, 6, missing=[2]), turn("narrow", 3, 12, start=5)],
        "rewritten": [turn("narrow", 3, 4)],
    },
    "wide": {"a/b é": [turn("wide", 1, 5), turn("wide", 2, 9, final=False)]},
}


def write(folder):
    """A checkpoint with retention and a fence, then commits with a turn, a delete and an annotation."""
    lake, requests = routelake.Lake(folder), REQUESTS["narrow"]
    run = lake.create_run("narrow", SHAPES["narrow"], buckets=1, model="none", metadata={"note": "a fixture"})
    with run.writer(source="fixture") as writer:
        first = [("old", *EXPIRED["old"]), ("rewritten", turn("narrow", 2, 7)), ("continued", requests["continued"][0])]
        for request_id, segment in first + [("folded", segment) for segment in requests["folded"]]:
            segment.append_to(writer, request_id, run.shape)
        writer.annotate("folded", reward=1.0)
        writer.flush()
        run.compact(keep_steps=1)
        lake.gc(grace=0)
        run.delete(["rewritten"])
        requests["rewritten"][0].append_to(writer, "rewritten", run.shape)
        requests["continued"][1].append_to(writer, "continued", run.shape)
        writer.annotate("continued", reward=0.5)
    run = lake.create_run("wide", SHAPES["wide"], partitioning="request")
    with run.writer() as writer:
        for segment in REQUESTS["wide"]["a/b é"]:
            segment.append_to(writer, "a/b é", run.shape)
    run.finish()
