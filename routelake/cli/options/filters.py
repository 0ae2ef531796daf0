"""`--steps` and `--label`, which several commands take."""

import re
from typing import Annotated

import typer

from routelake.errors import InputError

StepRange = Annotated[str | None, typer.Option("--steps", help="Only these steps, as in 3 or 10-19 or 100-.")]


def step_ranges(steps: str | None, flag: str = "--steps") -> list[tuple[int, int]]:
    """Ranges that include both ends."""
    ranges = []
    for part in [] if steps is None else steps.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{1,18})?)?\s*", part)
        if not found:
            raise InputError(f"{flag} takes steps and ranges, as in 3 or 0-9,20 or 100-, not {steps!r}")
        first = int(found[1])
        ranges.append((first, int(found[3] or 2**63 - 1) if found[2] else first))
    return ranges


def step_range(steps: str | None) -> range | None:
    ranges = [range(first, last + 1) for first, last in step_ranges(steps)]
    if len(ranges) > 1:
        raise InputError(f"--steps takes one step or one range here, not {steps!r}")
    return ranges[0] if ranges else None


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not name or not equals or name in labels:
            raise InputError(f"--label takes NAME=VALUE, once for each name, not {pair!r}")
        labels[name] = value
    return labels
