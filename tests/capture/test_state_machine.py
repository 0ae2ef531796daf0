"""Every event of the lifecycle, in combination, against the toy engine's oracle."""

import dataclasses
import logging
import uuid
from collections import Counter

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import routelake
from tests.capture.spy import SpyWriter
from tests.capture.toy_engine import SHAPE, VOCABULARY, ToyEngine
from tests.kernels.common import DEVICE

# What the stored reason must say, for each way in which the oracle can lose a row.
REASONS = {
    "moved in secret": "no recorded step wrote",
    "suspended": "no recorded step wrote",
    "cleared": "no recorded step wrote",
    "void block": "no recorded step wrote",
    "silent layer": "gave no ids",
    "not computed": "did not compute",
    "dropped": "dropped on abort",
}
SEEN = Counter()

# Each rule is an event and then a few steps, so that requests get far enough for the events to matter.
steps = st.lists(
    st.tuples(
        st.sampled_from([8, 3, 1]),
        st.sampled_from([0, 1, 3]),
        st.sampled_from([None, "slot", "count"]),
        st.sampled_from([None] * 15 + [2]),
    ),
    max_size=3,
)
prompts = st.builds(
    lambda shared, own: [1] * shared + own,
    st.sampled_from([8, 4, 0]),
    st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=5),
)
picks = st.integers(0, 11)
mostly = st.sampled_from([True, True, True, False])


class Lifecycle(RuleBasedStateMachine):
    engine = None

    @initialize(per_layer=st.booleans(), extra_columns=st.integers(0, 1), prompt=prompts)
    def start(self, per_layer, extra_columns, prompt):
        self.run = routelake.Lake(f"memory://{uuid.uuid4().hex}").create_run("run", SHAPE, buckets=1)
        self.spy = SpyWriter(self.run.writer())
        self.engine = ToyEngine(self.spy, DEVICE, per_layer, extra_columns)
        self.engine.admit(prompt)

    def pick(self, index):
        if not self.engine.sequences:
            self.engine.admit([1] * 9)
        sequences = list(self.engine.sequences.values())
        return sequences[index % len(sequences)]

    @rule(steps=steps)
    def advance(self, steps):
        for step in steps:
            self.engine.step(*step)

    @rule(prompt=prompts, steps=steps)
    def admit(self, prompt, steps):
        self.engine.admit(prompt)
        self.advance(steps)

    @rule(index=picks, told=mostly, steps=steps)
    def fork(self, index, told, steps):
        self.engine.fork(self.pick(index), told)
        self.advance(steps)

    @rule(index=picks, told=mostly, back=mostly, steps=steps)
    def swap(self, index, told, back, steps):
        self.engine.swap(self.pick(index), told)
        self.advance(steps)
        if back:
            self.engine.swap(self.pick(index), told)

    @rule(index=picks, steps=steps)
    def preempt(self, index, steps):
        self.engine.preempt(self.pick(index))
        self.advance(steps)

    @rule(
        indices=st.sets(picks, min_size=1, max_size=3),
        how=st.sampled_from(["stop", "partial", "keep", "drop"]),
        cut=st.booleans(),
        steps=steps,
    )
    def end(self, indices, how, cut, steps):
        sequences = list(dict.fromkeys(self.pick(index) for index in sorted(indices)))
        for sequence in sequences:
            # An EOS among accepted drafts, or one more step already queued: the engine computed past the end.
            floor = max(sequence.prompt_tokens, sequence.start + 1, max(sequence.kept, default=0) + 2)
            if cut and how == "stop" and len(sequence.tokens) > floor:
                sequence.tokens.pop()
        self.engine.end(sequences, how)
        self.advance(steps)

    @rule(steps=steps)
    def update_weights(self, steps):
        self.engine.version += 1
        self.engine.recorder.set_policy_version(self.engine.version)
        self.advance(steps)

    @rule(dummy=st.booleans(), index=st.none() | picks, steps=steps)
    def suspend_for_a_while(self, dummy, index, steps):
        self.engine.recorder.suspend()
        self.engine.suspended = True
        if dummy:
            self.engine.dummy_run()
        self.advance(steps)
        if index is not None:
            self.engine.end([self.pick(index)], "stop")
        self.engine.recorder.resume()
        self.engine.suspended = False

    @rule(dummy=mostly)
    def dummy_run_or_clear(self, dummy):
        self.engine.dummy_run() if dummy else self.engine.clear()

    def teardown(self):
        if (engine := self.engine) is None:
            return
        engine.end(list(engine.sequences.values()), "stop")
        engine.recorder.close()
        self.spy.writer.close()
        assert Counter(dataclasses.asdict(engine.recorder.counters)) == engine.totals
        assert sorted(self.run.request_ids()) == sorted(engine.expected)
        for routing in self.run.get_many(list(engine.expected)):
            tokens, rows, how = engine.expected[routing.request_id]
            assert (routing.token_ids.tolist(), routing.finish_reason) == (tokens, how)
            assert routing.valid.tolist() == [not rows[position].lost for position in range(len(tokens) - 1)] + [False]
            for position, row in rows.items():
                if row.lost:
                    assert any(REASONS[row.lost] in (reason or "") for reason in self.spy.reasons[routing.request_id])
                else:
                    assert routing.experts[position].tolist() == row.experts
                    assert routing.policy_version[position] == row.version
                SEEN[row.lost or "exact"] += 1
        SEEN.update(engine.events, counts=self.spy.num_counts)


def test_every_stored_row_is_exact_or_missing_for_the_stated_reason(caplog):
    caplog.set_level(logging.ERROR, "routelake.capture")
    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    options["phases"] = [Phase.generate]  # shrinking a failure takes minutes
    run_state_machine_as_test(Lifecycle, settings=settings(max_examples=60, stateful_step_count=25, **options))
    expected = {*REASONS, "exact", "prefix hit", "fork", "swap", "preemption", "rejected draft", "counts"}
    assert {event for event, count in SEEN.items() if count} == expected
    assert SEEN["exact"] > sum(SEEN[reason] for reason in REASONS) / 2, SEEN
