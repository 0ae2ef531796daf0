"""Routing for verl's Megatron engine, which replays by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.models.patches import Wrapper
from routelake.train.data.collation import collate
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.layouts import jagged, to_nemo_rl
from routelake.train.integrations.verl import internals


class MegatronReplay:
    def __init__(self, engine: Any, shape: ModelShape, replays: bool) -> None:
        self._speaks, self._replays = engine.is_mp_src_rank_with_outputs(), replays
        if replays:
            internals.check("megatron")
            internals.wrap_megatron_targets(spare_gaps)

    def skip(self, data: Any) -> None:
        tensordict_utils.assign_non_tensor_data(data, "enable_routing_replay", False)

    @contextmanager
    def over(self, data: Any, routings: list[Routing], tally: Tally | None) -> Iterator[None]:
        if self._replays:
            data["routed_experts"] = jagged(to_nemo_rl(routings)["routed_experts"])  # that layout has -1 in its gaps
        if tally is not None and self._speaks:
            for routing in routings:
                if routing.token_ids[0] >= 0:  # or it is a padding sample
                    tally.add_routing(collate([routing]).to(get_device_id()), None, self._replays)
        yield


def spare_gaps(set_targets: Wrapper, experts: torch.Tensor, /, *args: Any, replay_mask: Any, **kwargs: Any) -> Any:
    """verl's routers take a mask of the tokens to replay, which verl makes from the lengths alone."""
    recorded = replay_mask.values() & (experts.values()[:, 0, 0] >= 0).to(replay_mask.device)
    mask = torch.nested.nested_tensor_from_jagged(recorded, replay_mask.offsets())
    return set_targets(experts, *args, replay_mask=mask, **kwargs)
