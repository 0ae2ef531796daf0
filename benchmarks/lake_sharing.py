"""What sharing saves on the real trace: bytes stored, bytes fetched and the writer's CPU, against the unique rows.

No row of the trace is used twice, except where a request repeats it.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import routelake
from benchmarks.common import GRANITE, save, trace
from routelake.lake.internal import store_of

SAMPLES, PROMPT, RESPONSE = 16, 8000, 200
TURNS, TURN = 64, 200
CPU_ROUNDS = 15


def unique_rows():
    """The trace's rows end to end, less the prompts that its own samples repeat."""
    seen, token_ids, experts = set(), [], []
    for rollout in trace():
        first = rollout["prompt_tokens"] if rollout["group"] in seen else 0
        seen.add(rollout["group"])
        token_ids.append(rollout["token_ids"][first:-1])
        experts.append(rollout["experts"][first:])
    return np.concatenate(token_ids), np.concatenate(experts)


TOKEN_IDS, EXPERTS = unique_rows()


def append_of(request_id, rows, start=0, **keywords):
    return (
        {"request_id": request_id, "token_ids": TOKEN_IDS[rows], "experts": EXPERTS[rows[start:-1]]}
        | keywords
        | {"start": start}
    )


def group(prompt=PROMPT):
    own = (prompt + number * RESPONSE + np.arange(RESPONSE) for number in range(SAMPLES))
    return [
        append_of(f"sample-{number}", np.r_[:prompt, rows], prompt_tokens=prompt, group="prompt", step=0)
        for number, rows in enumerate(own)
    ]


def groups_unique_rows():
    """As one request, in one commit."""
    return [append_of("unique", np.arange(PROMPT + SAMPLES * RESPONSE), prompt_tokens=PROMPT, step=0)]


def agent(resends, new_ids=False):
    return [
        append_of(
            f"turn-{number}" if new_ids else "agent",
            np.arange((number + 1) * TURN),
            start=0 if resends else max(number * TURN - 1, 0),
            prompt_tokens=number * TURN + TURN // 2,
            step=0,
        )
        for number in range(TURNS)
    ]


@contextmanager
def written(appends, share_prefixes=False):
    """A lake in which each append has a commit of its own."""
    with tempfile.TemporaryDirectory() as folder:
        run = routelake.Lake(folder).create_run("run", GRANITE, share_prefixes=share_prefixes)
        with run.writer() as writer:
            for append in appends:
                writer.append(**append)
                writer.flush()
        yield folder


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def fetched_bytes(folder):
    """By a new reader of all requests, with the catalog."""
    run, sizes = routelake.Lake(folder).run("run"), []
    store = store_of(run)
    get = store.get
    store.get = lambda *arguments: (sizes.append(len(data := get(*arguments))), data)[1]
    assert all(routing.complete for routing in run.get_many(run.request_ids()))
    return sum(sizes)


def measured(appends, **options):
    """Bytes by measure, and by whether the lake is compacted."""
    found = {}
    with written(appends, **options) as folder:
        for compacted in (False, True):
            if compacted:
                routelake.Lake(folder).run("run").compact()
                routelake.Lake(folder).gc(grace=0)
            found |= {("stored", compacted): stored_bytes(folder), ("fetched", compacted): fetched_bytes(folder)}
    return found


def cpu_seconds(appends, share_prefixes):
    """Of all threads, from the first append to the end of one flush."""
    with tempfile.TemporaryDirectory() as folder:
        run = routelake.Lake(folder).create_run("run", GRANITE, share_prefixes=share_prefixes)
        with run.writer() as writer:
            begun = time.process_time()
            for append in appends:
                writer.append(**append)
            writer.flush()
            return time.process_time() - begun


def main():
    unique, new_rows = measured(groups_unique_rows()), measured(agent(resends=False))
    cases = {
        "group, not shared": (measured(group()), unique),
        "group, shared": (measured(group(), share_prefixes=True), unique),
        "agent that resends": (measured(agent(resends=True)), new_rows),
        "agent with an id for each turn, shared": (measured(agent(True, new_ids=True), share_prefixes=True), new_rows),
    }
    rows = [
        {"what": what, "measure": f"bytes {measure}", "compacted": compacted, "value": size}
        | {"baseline": baseline[measure, compacted], "ratio": size / baseline[measure, compacted]}
        for what, (sizes, baseline) in cases.items()
        for (measure, compacted), size in sizes.items()
    ]
    distinct = [append_of(f"request-{n}", np.arange(n * 1500, (n + 1) * 1500), step=0) for n in range(SAMPLES)]
    for what, appends in (("group of 4,096-token prompts", group(4096)), ("nothing to share", distinct)):
        off, on = np.median([[cpu_seconds(appends, share) for share in (False, True)] for _ in range(CPU_ROUNDS)], 0)
        rows.append({"what": what, "measure": "CPU seconds", "value": on, "baseline": off, "ratio": on / off})
    save("lake_sharing", rows)


if __name__ == "__main__":
    main()
