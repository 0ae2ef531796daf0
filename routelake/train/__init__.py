"""Train from the lake: datasets, batches, trainers' layouts, and routing replay."""

from routelake.errors import needs_extra

with needs_extra("torch"):
    from routelake.train.data.batch import Batch
    from routelake.train.data.collation import Collator, collate
    from routelake.train.data.dataset import RoutingDataset
    from routelake.train.data.follower import Follower
    from routelake.train.integrations.layouts import to_nemo_rl, to_skyrl, to_slime, to_verl
    from routelake.train.integrations.megatron import replay_megatron, to_megatron
    from routelake.train.replaying.measure import Measurement, measure
    from routelake.train.replaying.replay import Replay, replay
    from routelake.train.replaying.report import ReplayReport

__all__ = [
    "Batch",
    "Collator",
    "Follower",
    "Measurement",
    "Replay",
    "ReplayReport",
    "RoutingDataset",
    "collate",
    "measure",
    "replay",
    "replay_megatron",
    "to_megatron",
    "to_nemo_rl",
    "to_skyrl",
    "to_slime",
    "to_verl",
]
