"""The heavy work on a Ray cluster. Call `ray.init` first; every node needs routelake and access to the lake."""

from routelake.errors import needs_extra

with needs_extra("ray"):
    from routelake.cluster.dataset import read_run
    from routelake.cluster.scans import coactivation, compare
    from routelake.cluster.upkeep import compact, verify

__all__ = ["coactivation", "compact", "compare", "read_run", "verify"]
