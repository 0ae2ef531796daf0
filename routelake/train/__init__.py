"""Train from the lake: datasets, batches, trainers' layouts, and routing replay."""

from routelake.errors import needs_extra

with needs_extra("torch"):
    from routelake.train.batch import Batch
    from routelake.train.collation import Collator, collate
    from routelake.train.dataset import RoutingDataset
    from routelake.train.follower import Follower
    from routelake.train.layouts import to_nemo_rl, to_skyrl, to_slime, to_verl
    from routelake.train.megatron import replay_megatron, to_megatron
    from routelake.train.replaying import Replay, replay
    from routelake.train.report import ReplayReport

__all__ = [
    "Batch",
    "Collator",
    "Follower",
    "Replay",
    "ReplayReport",
    "RoutingDataset",
    "collate",
    "replay",
    "replay_megatron",
    "to_megatron",
    "to_nemo_rl",
    "to_skyrl",
    "to_slime",
    "to_verl",
]
