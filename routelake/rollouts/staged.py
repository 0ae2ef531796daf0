"""A made-up training job for `demo`, so that the dashboard has something to investigate.

Each step has the same real rollouts. The rewards, the metrics' course and the faults are staged: a layer collapses, the
job restarts from before that, an engine loses some rows, and another layer begins to collapse.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from routelake.lake.lake import Lake
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.lake.write.writer import Writer

_RESTART, _GAP = 10, 17  # steps
_ATTEMPTS = (range(20), range(_RESTART, 30))
_COLLAPSE_STEPS = 8  # an attempt's last


def mismatch_metrics(by_layer: Mapping[int, float]) -> dict[str, float]:
    named = {f"routelake/router_mismatch/{layer}": share for layer, share in by_layer.items()}
    return named | {"routelake/router_mismatch": float(np.mean(list(by_layer.values())))}


def write_job(lake: Lake, name: str, like: Run, rollouts: Sequence[Routing], mismatch: Mapping[int, float]) -> None:
    """`mismatch` is each layer's share of routers that differ in the trainer, while all is well."""
    about = {"note": "made up by routelake demo, over real routing"}
    run = lake.create_run(name, like.shape, model=like.model, rollup_labels=like.rollup_labels, metadata=about)
    random, layers = np.random.default_rng(0), run.shape.moe_layers
    for attempt, steps in enumerate(_ATTEMPTS):
        if attempt:
            run.rewind(_RESTART)
        ailing = len(layers) * (attempt + 1) // 3
        with run.writer(source="staged") as writer:
            for step in steps:
                collapse = 0.95 * max(1 - (steps[-1] - step) / _COLLAPSE_STEPS, 0)
                for number, rollout in enumerate(rollouts):
                    experts = _collapsed(rollout, ailing, collapse, random)
                    request_id = _append(
                        writer, rollout, experts, step, number, (attempt, step, number) == (1, _GAP, 0)
                    )
                    writer.annotate(request_id, reward=round(random.normal(0.3 + step / 60 - collapse / 2, 0.1), 2))
                shares = {layer: share * random.uniform(0.95, 1.05) for layer, share in mismatch.items()}
                shares[layers[ailing]] += collapse / 2
                writer.log(step, loss=1 / (1 + step / 10) + collapse / 2, **mismatch_metrics(shares))
    run.compact()


def _collapsed(rollout: Routing, index: int, share: float, random: np.random.Generator) -> np.ndarray:
    """The rollout's rows, with that share of one layer's sent to the same few experts."""
    experts = rollout.experts[:-1].astype(np.int32)
    experts[random.random(len(experts)) < share, index] = np.arange(rollout.shape.top_k)
    experts[~rollout.valid[:-1]] = -1
    return experts


def _append(writer: Writer, rollout: Routing, experts: np.ndarray, step: int, number: int, with_gap: bool) -> str:
    if with_gap:
        experts[-12:-4] = -1
    writer.append(
        request_id := f"step{step}-{number}",
        rollout.token_ids,
        experts,
        prompt_tokens=int(np.count_nonzero(~rollout.sampled)),
        step=step,
        policy_version=step,
        group=f"step{step}-{rollout.group}",
        labels=rollout.labels,
        finish_reason=rollout.finish_reason,
        missing_reason="staged: the engine lost these rows" if with_gap else None,
    )
    return request_id
