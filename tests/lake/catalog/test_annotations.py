"""The value that was flushed last counts, whichever writer it came from."""

import random
from contextlib import ExitStack

import routelake
from tests.lake.common import SHAPE, calls_to, files_in, put


def test_corrections_count_in_the_order_of_their_flushes_through_compaction_and_gc(lake_url):
    lake, pick = routelake.Lake(lake_url), random.Random(0)
    put(run := lake.create_run("run", SHAPE), "a")
    with ExitStack() as stack:
        writers = [stack.enter_context(run.writer()) for _ in range(3)]
        for reward in range(14):
            writer = pick.choice(writers)
            writer.annotate("a", reward=reward)
            writer.flush()
            if reward == 9:
                run.compact()
                lake.gc(grace=0)
            assert run.get("a").annotations == {"reward": reward}
    assert routelake.connect(lake).sql("SELECT annotations['reward'] FROM requests").fetchall() == [(13,)]


def test_a_lone_annotator_claims_one_revision_and_gc_keeps_only_the_last(tmp_path):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("run", SHAPE)
    with calls_to(lake) as calls:
        for _ in range(2):
            with run.writer() as writer:
                for reward in range(3):
                    writer.annotate("a", reward=reward)
                    writer.flush()
    claimed = [key for method, key, _ in calls if method == "put" and "/revisions/" in key]
    lake.gc(grace=0)
    assert (len(claimed), files_in(tmp_path, "bookkeeping/run=run/revisions")) == (2, [tmp_path / claimed[-1]])
