"""The rules for attempts, deletes, annotations and metrics, entry by entry, in plain Python."""

from collections import Counter
from typing import NamedTuple

from tests.lake import oracle


class Segment(NamedTuple):
    request_id: str
    attempt: int
    written: oracle.Written


class Reward(NamedTuple):
    request_id: str
    attempt: int
    value: float


class Loss(NamedTuple):
    step: int
    attempt: int
    value: float


class RunOracle:
    def __init__(self, shape):
        self.shape = shape
        self.rewinds = []  # the step at which each attempt after the first began
        self.segments, self.rewards, self.losses = [], [], []  # each in the order of their flushes
        self.expired_load = Counter()
        self.has_expired = False
        self.torn = set()  # ids that have lost some segments. An abandoned attempt may have needed those rows.

    @property
    def attempt(self):
        return len(self.rewinds)

    def rewind(self, step):
        self.rewinds.append(step)
        self.expired_load = Counter({cell: count for cell, count in self.expired_load.items() if cell[0] < step})

    def shows(self, entry, view):
        if entry.attempt > view:
            return False
        if isinstance(entry, Reward):
            if entry.attempt == view:
                return True
            known = [s for s in self.segments if s.request_id == entry.request_id and self.shows(s, entry.attempt)]
            return bool(known) and all(self.shows(segment, view) for segment in known)
        step = entry.step if isinstance(entry, Loss) else entry.written.step
        return all(step < rewound_to for rewound_to in self.rewinds[entry.attempt : view])

    def requests(self, view=None):
        found = {}
        for segment in self.segments:
            if self.shows(segment, self.attempt if view is None else view):
                found.setdefault(segment.request_id, []).append(segment.written)
        return found

    def newest_rewards(self, view):
        return {reward.request_id: reward.value for reward in self.rewards if self.shows(reward, view)}

    def newest_losses(self, view):
        shown = [loss for loss in self.losses if self.shows(loss, view)]
        return {loss.step: loss.value for loss in sorted(shown, key=lambda loss: loss.attempt)}

    def is_free(self, request_id, attempt):
        """Whether a request that this attempt writes under the id meets no other, in any view."""
        return all(request_id not in self.requests(view) for view in range(attempt, self.attempt + 1))

    def delete(self, request_ids):
        self._remove(lambda entry: getattr(entry, "request_id", None) in request_ids and self._is_live(entry))

    def expire(self, request_ids):
        self.expired_load += oracle.load({name: self.requests()[name] for name in request_ids}, self.shape)
        self.has_expired |= bool(request_ids)
        self.delete(request_ids)

    def delete_attempt(self, attempt):
        """Returns the number of requests."""
        doomed = [each for each in self.segments if each.attempt == attempt and not self._is_live(each)]
        superseded = [reward for reward in self.rewards if not self._is_live(reward)]
        self._remove(lambda entry: entry.attempt == attempt and not self._is_live(entry))
        self.rewards = [reward for reward in self.rewards if reward not in superseded or not self._is_live(reward)]
        return len({segment.request_id for segment in doomed})

    def expire_superseded(self):
        """Their metrics stay."""
        self.has_expired = True
        self._remove(lambda entry: not isinstance(entry, Loss) and not self._is_live(entry))

    def _is_live(self, entry):
        return self.shows(entry, self.attempt)

    def _remove(self, goes):
        touched = {segment.request_id for segment in self.segments if goes(segment)}
        self.segments, self.rewards, self.losses = [
            [entry for entry in entries if not goes(entry)] for entries in (self.segments, self.rewards, self.losses)
        ]
        self.torn = (self.torn | touched) & {segment.request_id for segment in self.segments}
