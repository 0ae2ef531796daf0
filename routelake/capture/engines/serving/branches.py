"""The plugins' `branch` option. A front end never waits for the lake, so it goes by the turns that it has served."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from routelake.capture.engines.serving.tags import Tags, check_start
from routelake.lake.format.branches import History, branch_key, branch_point, family_of, num_shared

_MAX_TOKENS = 2**26  # that are remembered: 256 MiB
_TOKENS_FOR_A_KEY = 128  # what a request takes beside its tokens
_NOTHING = History(np.zeros(0, np.int32), 0)


@dataclass
class _Family:
    histories: dict[str, History] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)

    def size(self) -> int:
        return min(sum(len(each.token_ids) + _TOKENS_FOR_A_KEY for each in self.histories.values()), _MAX_TOKENS)


@dataclass(frozen=True)
class Turn:
    tags: Tags  # under which it is stored
    prompt: NDArray[np.int32]
    family: _Family


class Branches:
    """A turn is placed when it arrives, so its key is known before its reply begins."""

    def __init__(self) -> None:
        self._families: LRUCache[tuple[int | None, str], _Family] = LRUCache(_MAX_TOKENS, _Family.size)

    def begin(
        self, tags: Tags, prompt_token_ids: Sequence[int], engine_id: str, media: Iterable[tuple[int, object]] = ()
    ) -> Turn:
        """`tags` are `named`. One that gives its own `parent` keeps it, and its key.

        `media` has the first position of each image, video or sound, and a hash of it. One without a hash equals none.
        """
        assert tags.request_id is not None
        prompt, name = np.array(prompt_token_ids, np.int32), family_of(tags.request_id)
        for position, content in media:  # their tokens are all alike, so one becomes a number that no token has
            prompt[position : position + 1] = -2 - (zlib.crc32(str(content or engine_id).encode()) >> 2)
        family = self._families.get((tags.attempt, name)) or _Family()
        if tags.episode is None:
            tags = replace(tags, episode=name)
        if tags.parent is None and tags.request_id in family.histories:
            tags = _placed(family, tags, prompt, engine_id)
        assert tags.request_id is not None
        check_start(tags.start, len(prompt))
        family.histories.setdefault(tags.request_id, _NOTHING._replace(num_rows=tags.start))
        family.running.add(tags.request_id)
        self._families[tags.attempt, name] = family
        return Turn(tags, prompt, family)

    def end(self, turn: Turn, output_token_ids: Sequence[int]) -> None:
        family, key = turn.family, turn.tags.request_id
        assert key is not None
        family.running.discard(key)
        token_ids = np.concatenate([turn.prompt, np.array(output_token_ids, np.int32)])
        if len(output_token_ids):
            family.histories[key] = History(token_ids, len(token_ids) - 1)
        elif turn.tags.parent is None:  # it may be stored, but without routing
            family.histories[key] = family.histories[key]._replace(token_ids=token_ids)
        else:  # it may not have reached the scheduler, and then nothing records its parent
            family.histories.pop(key, None)
        self._families[turn.tags.attempt, family_of(key)] = family

    def withdraw(self, turn: Turn) -> None:
        """In place of `end`, for a turn that the engine has refused, and of which nothing is stored."""
        family, key = turn.family, turn.tags.request_id
        assert key is not None
        family.running.discard(key)
        if not len(family.histories.get(key, _NOTHING).token_ids):
            family.histories.pop(key, None)


def _placed(family: _Family, tags: Tags, prompt: NDArray[np.int32], engine_id: str) -> Tags:
    continued = {
        key: history
        for key, history in family.histories.items()
        if key not in family.running and num_shared(history, prompt) == len(history.token_ids)
    }
    if continued:
        key = max(continued, key=lambda key: len(continued[key].token_ids))
        return replace(tags, request_id=key, start=min(tags.start, continued[key].num_rows))
    parent, start = branch_point(family.histories, prompt)
    return replace(tags, request_id=branch_key(parent, engine_id.encode()), parent=parent, start=start)
