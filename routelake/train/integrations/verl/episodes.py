"""Which request of the lake each call of an agent loop goes to, and which one holds each of the loop's outputs.

verl gives its engines only tokens, so the tokens tell: a call that extends an earlier one is its next turn. Any other
begins a request of its own, which takes what it can from the earlier request that is most like it.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A loop may close a reply with a few trained tokens of its own, such as an EOS. More were sampled in another context.
MAX_APPENDED = 8


@dataclass(eq=False)
class Request:
    key: str
    tokens: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    num_rows: int = 0  # that an engine has stored
    media: Sequence[object] = ()
    parent: str | None = None  # until an engine has stored it
    open: bool = True  # no call is under way, and we know all that the engine stored

    @property
    def is_stored(self) -> bool:
        return self.num_rows > 0 and self.parent is None


class Episode:
    """One run of an agent loop on one prompt."""

    def __init__(self, name: str, tags: Mapping[str, Any]) -> None:
        # A job that resumes may run a prompt again under the same name.
        self._prefix, self._tags = f"{name}-{tags['attempt']}", {**tags, "episode": name}
        self._requests: list[Request] = []

    def begin(self, prompt_ids: Sequence[int], media: Sequence[object] = ()) -> tuple[Request, dict[str, Any]]:
        """The request for a call, and its tags. All images have the same tokens, so `media` must agree too."""
        prompt = np.array(prompt_ids, np.int64)
        shared = {each: _common(each.tokens, prompt) for each in self._requests if _begins(media, each.media)}
        extended = [each for each, count in shared.items() if each.open and count == len(each.tokens)]
        if extended:
            request = max(extended, key=shared.__getitem__)
        else:
            # The prompt's last row gives the first sampled token, so it is the new request's own.
            rows = {
                each: min(count, each.num_rows, len(prompt) - 1) for each, count in shared.items() if each.is_stored
            }
            start = max(rows.values(), default=0)
            parent = max(rows, key=rows.__getitem__).key if start else None
            request = Request(f"{self._prefix}-{len(self._requests)}", num_rows=start, parent=parent)
            self._requests.append(request)
        request.tokens, request.media, request.open = prompt, list(media), False
        return request, {**self._tags, "request_id": request.key, "start": request.num_rows, "parent": request.parent}

    def end(self, request: Request, reply_ids: Sequence[int]) -> None:
        """After a call that failed, leave this out: the engine may have stored tokens that we never saw."""
        if len(reply_ids):  # verl may have turned the call away before it reached an engine
            request.tokens = np.concatenate([request.tokens, np.array(reply_ids, np.int64)])
            request.num_rows, request.parent = len(request.tokens) - 1, None
        request.open = True

    def holder(
        self, prompt_ids: Sequence[int], response_ids: Sequence[int], response_mask: Sequence[int]
    ) -> tuple[str | None, int]:
        """The key of the request with an output's routing, and how many of the output's tokens that request has.

        Without a key, the number is that of the tokens whose routing is missing: none, if nothing is trained.
        """
        tokens = np.array([*prompt_ids, *response_ids], np.int64)
        stored = [each for each in self._requests if each.is_stored]
        shared = {each: min(_common(each.tokens, tokens), each.num_rows + 1) for each in stored}
        # Of requests that hold as much, the shortest is the one that ended there.
        best = max(shared, key=lambda each: (shared[each], -len(each.tokens)), default=None)
        count = 0 if best is None else shared[best]
        trained = sum(response_mask[max(count - len(prompt_ids), 0) :])
        if trained > (MAX_APPENDED if count > len(prompt_ids) else 0):
            return None, len(tokens)
        return None if best is None else best.key, count


def _common(ours: NDArray[np.int64], theirs: NDArray[np.int64]) -> int:
    length = min(len(ours), len(theirs))
    differing = np.flatnonzero(ours[:length] != theirs[:length])
    return int(differing[0]) if len(differing) else length


def _begins(media: Sequence[object], earlier: Sequence[object]) -> bool:
    return len(earlier) <= len(media) and all(map(operator.is_, earlier, media))
