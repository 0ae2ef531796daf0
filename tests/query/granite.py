"""A small lake of real Granite routing, and the same routing as plain arrays for numpy to count."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import routelake

SHAPE = routelake.ModelShape(num_layers=24, num_experts=32, top_k=8)
ROWS, STEPS = 150, 4
TRACE = Path(__file__).parents[2] / "benchmarks" / "data" / "granite-trace.npz"


@dataclass(frozen=True)
class Rollout:
    request_id: str
    token_ids: np.ndarray
    experts: np.ndarray  # [rows, layers, K]; -1 where missing
    prompt_tokens: int
    cached_tokens: int
    step: int
    source: str
    labels: dict
    reward: float | None

    @property
    def valid(self):
        return self.experts[:, 0, 0] >= 0

    def mask(
        self, first_step=0, last_step=STEPS, phase=None, labels=None, cached=None, source=None, policy_version=None
    ):
        """The rows that the macros' filters leave."""
        position = np.arange(len(self.experts))
        mask = self.valid & (first_step <= self.step <= last_step) & ((labels or {}).items() <= self.labels.items())
        mask &= source in (None, self.source) and policy_version in (None, self.step // 2)
        if phase:
            mask &= (position >= self.prompt_tokens) == (phase == "response")
        if cached is not None:
            mask &= (position < self.cached_tokens) == cached
        return mask


@cache
def rollouts():
    """Two samples of each of the trace's 16 prompts. One has five rows missing, and one has no reward."""
    trace = dict(np.load(TRACE))
    token_ids = np.split(trace["token_ids"], np.cumsum(trace["rows"] + 1)[:-1])
    experts = np.split(trace["experts"].astype(np.int16), np.cumsum(trace["rows"])[:-1])
    made = [
        Rollout(
            request_id=f"request-{number}",
            token_ids=token_ids[index][: ROWS + 1],
            experts=experts[index][:ROWS].copy(),
            prompt_tokens=min(int(trace["prompt_tokens"][index]), 100),
            cached_tokens=16 * (number % 2),
            step=number // 2 % STEPS,
            source=f"engine-{number % 3 % 2}",
            labels={"domain": str(trace["domain"][index]), "sample": str(number % 2)},
            reward=None if number == 7 else float(number % 3 == 0),
        )
        for number, index in enumerate(range(0, 64, 2))
    ]
    made[4].experts[105:110] = -1
    return made


@cache
def trainer_rollouts():
    """The same tokens with each row's slots reversed, and a fifth of the choices taken from the row before."""
    random, made = np.random.default_rng(0), []
    for rollout in rollouts()[:12]:
        experts = rollout.experts[:, :, ::-1].copy()
        moved = (random.random(experts.shape[:2]) < 0.2) & (rollout.valid & np.roll(rollout.valid, 1))[:, None]
        experts[moved] = np.roll(experts, 1, axis=0)[moved]
        made.append(replace(rollout, experts=experts))
    return made


def append(writer, rollout, rows=None):
    rows = rows or len(rollout.experts)
    writer.append(
        rollout.request_id,
        rollout.token_ids[: rows + 1],
        rollout.experts[:rows],
        prompt_tokens=rollout.prompt_tokens,
        cached_tokens=rollout.cached_tokens,
        logprobs=np.full(rows + 1 - rollout.prompt_tokens, -1.0 if writer.run.name == "grpo" else -1.5),
        step=rollout.step,
        policy_version=rollout.step // 2,
        labels=rollout.labels,
    )


def write(url):
    """Run "grpo" holds `rollouts`, after a resent turn and a delete. Run "trainer" holds `trainer_rollouts`."""
    lake = routelake.Lake(url)
    run = lake.create_run("grpo", SHAPE, ranked=True, rollup_labels=["domain"], buckets=1)
    with run.writer(source="engine-0") as first, run.writer(source="engine-1") as second:
        append(first, rollouts()[0], rows=120)
        append(first, replace(rollouts()[2], request_id="deleted"))
        for step in range(STEPS):
            for rollout in (rollout for rollout in rollouts() if rollout.step == step):
                append(first if rollout.source == "engine-0" else second, rollout)
                if rollout.reward is not None:
                    first.annotate(rollout.request_id, reward=rollout.reward)
            first.flush()
            second.flush()
    run.delete(["deleted"])
    with lake.create_run("trainer", SHAPE, buckets=1).writer() as writer:
        for rollout in trainer_rollouts():
            append(writer, rollout)
    return url


def rows(chosen=None, **filters):
    """[tokens, layers, K]"""
    return np.concatenate([rollout.experts[rollout.mask(**filters)] for rollout in chosen or rollouts()])


def routed_to(experts):
    """[..., K] ids as [..., E] flags."""
    return (experts[..., None] == np.arange(SHAPE.num_experts)).any(axis=-2)


def load(chosen=None, **filters):
    """[layers, E]"""
    return routed_to(rows(chosen, **filters)).sum(axis=0)


def step_loads(**filters):
    """[steps, layers, E]"""
    return np.stack([load(first_step=step, last_step=step, **filters) for step in range(STEPS)])
