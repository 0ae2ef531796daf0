"""Moved: import these from routelake.lake.internal."""

from routelake.lake.read.snapshot import Snapshot, check_positions

__all__ = ["Snapshot", "check_positions"]
