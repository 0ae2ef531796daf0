"""What a job does to its run, at random, and the same to the oracle. test_state_machine.py adds the faults."""

import random
import time
import uuid
from dataclasses import replace

import routelake
from routelake.lake.format.manifest import Manifest
from routelake.lake.upkeep.passes import RunUpkeep, Settings
from routelake.lake.upkeep.retention import Retention
from tests.lake import oracle
from tests.lake.common import rows
from tests.lake.oracle_run import Loss, Reward, RunOracle, Segment

SHAPE = routelake.ModelShape(num_layers=3, num_experts=6, top_k=2, moe_layers=[0, 2])
STEPS = 4
PIECED = [f"request-{number}" for number in range(5)]  # these get segments from anyone, at any time
WHOLE = [f"rollout-{number}" for number in range(7)]  # these are written at once, and may be parents


def tender(run, **limits):
    return RunUpkeep(run._store, run._manifest, Settings(Retention(**limits), grace=0, every=None))


class JobHistory:
    def __init__(self, seed, format_version):
        self.random = pick = random.Random(seed)
        self.url = f"memory://{uuid.uuid4().hex}"
        options = {"partitioning": pick.choice(["bucket", "request"]), "buckets": 2, "format_version": format_version}
        manifest = Manifest("run", SHAPE, **options, share_prefixes=format_version > 1 and pick.random() < 0.8)
        self.store, self.keys = routelake.Lake(self.url)._store, manifest.keys
        self.store.put(self.keys.manifest, manifest.encode())
        self.run, self.old_reader = self.reopen()[1], self.reopen()[1]
        self.upkeep = tender(self.reopen()[1])
        self.oracle = RunOracle(SHAPE)
        self.writers = [(self.run.writer(), 0) for _ in range(3)]  # each with the attempt in which it was opened
        self.appended_in = {}  # by writer and request, the attempt that its annotations follow
        self.plans = []  # each with the segment that it stands for
        self.versions = iter(pick.sample(range(1000), 1000))
        self.prompt = self.written(pick.randint(18, 30), has_ids=True, version=1000)

    def reopen(self):
        lake = routelake.Lake(self.url)
        return lake, lake.run("run")

    @property
    def is_upgraded(self):
        return self.run.format_version > 1

    def written(self, stop, start=0, has_ids=True, **changes):
        pick = self.random
        drawn = rows(stop - start - (pick.random() < 0.8 or not has_ids), SHAPE, pick.getrandbits(32)).tolist()
        segment = oracle.Written(
            token_ids=tuple(range(50, 50 + stop)) if has_ids else None,
            stop=stop,
            start=start,
            rows=tuple(tuple(map(tuple, row)) if pick.random() < 0.85 else None for row in drawn),
            prompt_tokens=pick.randint(0, stop),
            cached_tokens=pick.randint(0, stop),
            logprobs=tuple(pick.choice([None, -pick.randrange(64) / 8]) for _ in range(stop)),
            step=pick.randrange(STEPS),
            version=next(self.versions),
            final=pick.random() < 0.7,
        )
        return replace(segment, **changes)

    def segment(self):
        """For a writer that is opened now."""
        pick = self.random
        stop = pick.randint(1, 12)
        written = self.written(stop, pick.choice([0, pick.randrange(stop)]), pick.random() < 0.85)
        return Segment(request_id := pick.choice(PIECED), self.oracle.attempt, self.placed(request_id, written))

    def placed(self, request_id, written):
        """Version 1 drops hidden rows with no thought of a rewind, so there a request keeps to one step."""
        return written if self.is_upgraded else replace(written, step=PIECED.index(request_id) % STEPS)

    def a_writer(self):
        """And the attempt of what it is to write: its own, or the newest, as an engine is told it."""
        writer, own = self.random.choices(self.writers, [1, 1, 3])[0]
        return writer, own, self.random.choice([own, self.oracle.attempt])

    def commit(self, make_segments):
        writer, own, attempt = self.a_writer()
        for request_id, written in make_segments(attempt):
            written.append_to(writer, request_id, SHAPE, attempt=None if attempt == own else attempt)
            self.oracle.segments.append(Segment(request_id, attempt, written))
            self.appended_in[writer, request_id] = attempt
            if self.random.random() < 0.3:
                writer.flush()
        writer.flush()

    def append(self):
        self.commit(lambda _: [self.segment()[::2] for _ in range(self.random.randint(1, 3))])

    def retry(self):
        if earlier := [segment[::2] for segment in self.oracle.segments if segment.request_id in PIECED]:
            self.commit(lambda _: [self.random.choice(earlier)])

    def resend(self):
        """An agent's turns, each with the whole history."""
        request_id, stops = self.random.choice(PIECED), sorted(self.random.sample(range(3, 16), 3))
        steps = sorted(self.random.choices(range(STEPS), k=3), reverse=self.random.random() < 0.2)
        plain = {"prompt_tokens": 2, "logprobs": (None,) * 16}
        turns = (self.written(stop, step=step, **plain) for stop, step in zip(stops, steps, strict=True))
        turns = [self.placed(request_id, replace(turn, logprobs=turn.logprobs[: turn.stop])) for turn in turns]
        self.commit(lambda _: [(request_id, turn) for turn in turns])

    def free_ids(self, attempt):
        free = [request_id for request_id in WHOLE if self.oracle.is_free(request_id, attempt)]
        return self.random.sample(free, min(len(free), self.random.randint(1, 2)))

    def sample(self):
        """Rollouts of one prompt, with all of its rows or with the first of them."""

        def samples(attempt):
            for request_id in self.free_ids(attempt):
                own = self.written(self.prompt.stop + 4, version=self.prompt.version, final=True)
                shared = self.random.choice([len(self.prompt.rows), self.random.randint(8, len(self.prompt.rows))])
                logprobs = self.random.choice([self.prompt.logprobs, (None,) * shared])[:shared] + own.logprobs[shared:]
                yield request_id, replace(own, rows=self.prompt.rows[:shared] + own.rows[shared:], logprobs=logprobs)

        self.commit(samples)

    def branch(self):
        def children(attempt):
            for request_id in self.free_ids(attempt):
                if parents := sorted(set(WHOLE) & set(self.oracle.requests(attempt))):
                    [segment] = self.oracle.requests(attempt)[parent := self.random.choice(parents)]
                    yield request_id, self.child_of(parent, segment)

        if self.is_upgraded:
            self.commit(children)

    def child_of(self, parent, segment):
        start = self.random.randint(1, segment.stop - 1)
        own = tuple(self.random.choices(range(1000), k=self.random.randint(2, 5)))
        child = self.written(start + len(own), start, token_ids=segment.token_ids[:start] + own)
        history = tuple(oracle.merged([segment])[:start])
        return replace(child, parent=parent, inherited=history, prompt_tokens=self.random.randint(start, child.stop))

    def branch_before_its_parent(self):
        """Upkeep comes between the two."""
        if self.is_upgraded and len(ids := self.free_ids(attempt := self.oracle.attempt)) == 2:
            parent = self.written(self.random.randint(3, 12))
            segments = [Segment(ids[1], attempt, self.child_of(ids[0], parent)), Segment(ids[0], attempt, parent)]
            for segment in segments:
                with self.run.writer() as writer:
                    segment.written.append_to(writer, segment.request_id, SHAPE)
                if segment.written is not parent:
                    self.random.choice([self.tend, self.compact_and_gc, self.age_out, self.delete_an_attempt])()
            self.oracle.segments += segments

    def locate(self):
        live = [each for each in self.oracle.segments if self.oracle.shows(each, self.oracle.attempt)]
        whole = [each for each in live if each.request_id in WHOLE]
        self.plans += zip(self.run.locate(each.request_id for each in whole), whole, strict=True)

    def fetch(self):
        """A plan gives its request as it was located, for at least as long as any attempt has that."""
        routings = routelake.fetch([plan for plan, _ in self.plans], missing_ok=True)
        for routing, (_, segment) in zip(routings, self.plans, strict=True):
            if routing:
                oracle.assert_equal(routing, [segment.written])
            else:
                assert segment not in self.oracle.segments

    def annotate(self):
        writer, attempt, _ = self.a_writer()
        request_id = self.random.choice(PIECED)
        reward = Reward(request_id, self.appended_in.get((writer, request_id), attempt), self.random.random())
        writer.annotate(reward.request_id, reward=reward.value)
        self.oracle.rewards.append(reward)
        if self.is_upgraded:
            loss = Loss(self.random.randrange(STEPS), attempt, self.random.random())
            writer.log(loss.step, loss=loss.value)
            self.oracle.losses.append(loss)
        writer.flush()

    def replace_writer(self):
        self.writers.pop(0)[0].close()
        self.writers.append((self.run.writer(), self.oracle.attempt))

    def restart(self):
        """Two of the three writers stay, as stragglers."""
        if not self.is_upgraded:
            self.replace_writer()
            assert self.run.upgrade(share_prefixes=True)
        self.oracle.rewind(step := self.random.randint(1, STEPS))
        assert self.reopen()[1].rewind(step) == self.oracle.attempt
        self.replace_writer()

    def delete(self, request_id=None):
        request_id = request_id or self.random.choice(PIECED + WHOLE)
        assert self.reopen()[1].delete([request_id]) == (request_id in self.oracle.requests())
        self.oracle.delete([request_id])

    def delete_a_parent(self):
        if parents := [segment.written.parent for segment in self.oracle.segments if segment.written.parent]:
            self.delete(self.random.choice(parents))

    def delete_an_attempt(self):
        if self.oracle.attempt:
            attempt = self.random.randrange(self.oracle.attempt)
            assert self.reopen()[1].delete(attempt=attempt) == self.oracle.delete_attempt(attempt)

    def compact(self):
        self.reopen()[1].compact()

    def gc(self):
        self.reopen()[0].gc(grace=0)

    def compact_and_gc(self):
        self.compact()
        self.gc()

    def tend(self):
        """A pass of the upkeep loop, which lives as long as the history."""
        self.upkeep.tend()

    def expire(self):
        run, requests = self.reopen()[1], self.oracle.requests()
        steps = {request_id: oracle.last(segments).step for request_id, segments in requests.items()}
        kept = sorted(set(steps.values()))[-2:]
        old = {name for name, step in steps.items() if step not in kept and oracle.is_complete(requests[name])}
        # Two kinds may stay: one that an abandoned attempt goes on from, and one that began after the highest step
        # had ended, since it may be a restarted job's.
        times = run._snapshot().merged.segments.select(["request_id", "captured_at"]).to_pylist()
        ended = max((row["captured_at"] for row in times if steps[row["request_id"]] == kept[-1]), default=None)
        due = old & {row["request_id"] for row in times if row["captured_at"] <= ended}
        due -= {each.request_id for each in self.oracle.segments if not self.oracle.shows(each, self.oracle.attempt)}
        by_hand = self.random.random() < 0.5
        report = run.compact(keep_steps=2) if by_hand else tender(run, keep_steps=2).tend().compacted
        gone = set(requests).difference(run.request_ids())
        assert due <= gone <= old
        assert report.expired_requests == len(gone)
        self.oracle.expire(gone)

    def age_out(self):
        """Only the requests that are still going are left."""
        time.sleep(0.002)
        tender(self.reopen()[1], keep_for=0.001).tend()
        self.oracle.expire_superseded()
        self.oracle.expire([name for name, each in self.oracle.requests().items() if oracle.is_complete(each)])

    def check(self, run):
        view = run.attempt
        requests, rewards = self.oracle.requests(view), self.oracle.newest_rewards(view)
        unsure = self.oracle.torn if view < self.oracle.attempt else ()
        routings = oracle.assert_reads_equal(run, requests, unsure)
        if view == self.oracle.attempt or not self.oracle.has_expired:
            assert {each.request_id: each.annotations.get("reward") for each in routings} == {
                each.request_id: rewards.get(each.request_id) for each in routings
            }
        losses = run._snapshot().state.metrics.select(["step", "value"]).to_pydict().values()
        assert dict(zip(*losses, strict=True)) == self.oracle.newest_losses(view)

    def check_old_reader(self):
        self.check(self.old_reader)

    def check_an_abandoned_attempt(self):
        if self.oracle.attempt:
            attempt = self.random.randrange(self.oracle.attempt)
            self.check(self.reopen()[0].run("run", attempt=attempt))
            if not self.oracle.torn and not self.oracle.has_expired:
                oracle.assert_views_equal(self.url, SHAPE, self.oracle.requests(attempt), attempt=attempt)
