"""TRL's trainer, with routing replay."""

from routelake.errors import needs_extra

with needs_extra("trl"):
    from routelake.train.integrations.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
