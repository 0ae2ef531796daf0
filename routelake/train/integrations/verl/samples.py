"""All that travels through verl's driver and TransferQueue for a trajectory: its key, and then its plan."""

import json
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from routelake.errors import IncompleteError
from routelake.lake.run import Run
from routelake.train.integrations.job import fetching
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings

# Fields in the queue.
KEYS = "routelake_keys"  # JSON from the agent loop: for each of its outputs, `Episode.holder`
SAMPLES = "routelake_sample"  # a pickled `Sample`, from the driver

_POLL_SECONDS = 0.25
_OR_GO_ON = "With +routelake.missing=native the model routes such a trajectory itself, and it is counted"


@dataclass(frozen=True)
class Sample:
    name: str  # verl's key, which ends in the number of the loop's output
    key: str | None = None  # the lake's
    num_tokens: int = 0  # of the trajectory's first tokens, how many the engine had
    plan: Any = None
    padding: bool = False  # verl made it up, to fill the batch

    @classmethod
    def read(cls, name: str, keys: str | None, tag: Mapping[str, Any]) -> "Sample":
        """From a trajectory's field `KEYS`, if it has one, and its tag in the queue."""
        if tag.get("is_padding"):
            return cls(name, padding=True)
        if keys is None:
            return cls(name, None, tag["seq_len"])
        return cls(name, *json.loads(keys)[int(name.rpartition("_")[2])])

    def pack(self) -> bytes:
        return pickle.dumps(self)


def with_plans(run: Run, samples: Sequence[Sample], settings: Settings, tally: Tally) -> list[Sample]:
    """Wait for each sample's routing. One that does not get all its turns stops the job, or has no plan."""
    stops = settings.missing == "stop"
    if stops and (unknown := [each.name for each in samples if each.key is None and each.num_tokens]):
        raise IncompleteError(
            f"trajectory {unknown[0]!r} trains on tokens that no call of its agent loop's server_manager.generate "
            "sampled after the tokens that stand before them now, or is from the checkpoint of a job without "
            f"routelake. So it has no routing. {_OR_GO_ON}."
        )
    needed: dict[str, int] = {}
    for each in samples:
        if each.key is not None:
            needed[each.key] = max(each.num_tokens, needed.get(each.key, 0))
    plans: dict[str, Any] = {}
    deadline = time.monotonic() + settings.timeout
    # After each turn a request looks complete, so only its length shows that a later turn is still to come.
    while needed:
        patience = replace(settings, timeout=max(deadline - time.monotonic(), 0))
        found = dict(zip(needed, fetching.locate(run, list(needed), patience, tally), strict=True))
        plans |= {key: plan for key, plan in found.items() if plan is not None and plan.num_tokens >= needed[key]}
        needed = {key: count for key, count in needed.items() if key not in plans}
        if not needed or time.monotonic() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
        tally.wait_seconds += _POLL_SECONDS
    if needed and stops:
        raise IncompleteError(
            f"the last turn of request {next(iter(needed))!r} has not reached run {run.name!r} in time. {_OR_GO_ON}."
        )
    return [each if each.key is None else replace(each, plan=plans.get(each.key)) for each in samples]
