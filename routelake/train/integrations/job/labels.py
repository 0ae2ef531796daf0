"""A rollout's labels, from its prompt's row of the data set."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

logger = logging.getLogger("routelake.train")


def labels_of(row: Mapping[str, Any], rollup_labels: Sequence[str], *others: str) -> dict[str, str]:
    """Each is the column of its name. The `others` are taken if they are there."""
    for name in rollup_labels:
        if name not in row:
            _warn_of(name)
    return {name: str(row[name]) for name in (*rollup_labels, *others) if row.get(name) is not None}


@cache
def _warn_of(name: str) -> None:
    logger.warning("the data set has no column %r, so the rollouts lack that rollup label", name)
