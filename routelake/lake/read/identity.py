"""Telling a request from a later one of the same id. A delete or a rewind frees an id, but never a segment's id."""

from typing import NamedTuple

from routelake.lake.read.plan import Plan


class Mark(NamedTuple):
    """What a reader keeps of a request, to know it again: its last segment, and the run's attempt at the time."""

    attempt: int
    num_tokens: int
    writer: str
    sequence: int
    entry: int

    @classmethod
    def of(cls, plan: Plan) -> "Mark":
        request = plan._map
        return cls(plan.attempt, request.num_tokens, *request.stretches[request.spans[-1].stretch].segment_id)


def is_another(plan: Plan, mark: Mark | None) -> bool:
    """Whether what was marked is gone, and something new has taken its id. More turns leave a request the same.

    Without a mark, as in a state from before there were rewinds, all of the first attempt counts as the same.
    """
    request = plan._map
    if mark is None:
        return request.attempt > 0
    marked = mark[2:]
    if any(stretch.segment_id == marked for stretch in request.stretches):
        return False
    if plan.attempt > mark.attempt:  # a rewind may have left its earlier turns
        return request.attempt > mark.attempt
    # Compaction drops a segment once a retry hides it, and that retry has a lower id.
    return not any(stretch.stop == mark.num_tokens and stretch.segment_id < marked for stretch in request.stretches)


def beginning_of(plan: Plan) -> tuple[str, int, int, int]:
    """The id of a request's first segment, and the attempt of its last. Compaction changes neither."""
    request = plan._map
    return *request.stretches[request.spans[0].stretch].segment_id, request.attempt


def uid_of(plan: Plan) -> str:
    return plan._origin.uid
