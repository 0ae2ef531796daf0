"""The names of one batch's rollouts, through their turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from routelake.errors import InputError


@dataclass(frozen=True)
class Turn:
    """One request to the engine. A later turn is a request of its own, which continues its parent."""

    key: str
    group: str
    labels: Mapping[str, str]
    episode: str | None = None
    parent: str | None = None
    start: int = 0
    number: int = 0
    tokens: Sequence[int] = ()  # the prompt, and the completion once there is one

    def tags(self) -> dict[str, Any]:
        names = "group", "labels", "episode", "parent", "start"
        return {"request_id": self.key, **{name: getattr(self, name) for name in names}}


class Rollouts:
    """This process's rows of a batch. TRL does not say which row a later turn is for, but its tokens do."""

    def __init__(
        self, prefix: str, first_row: int, group_size: int, has_tools: bool, labels: Sequence[Mapping[str, str]]
    ) -> None:
        self._prefix, self._first_row, self._group_size, self._has_tools = prefix, first_row, group_size, has_tools
        self._labels = labels  # of each row
        self._latest: list[Turn] | None = None  # of each row
        self._going: list[int] = []  # the rows of the last call

    def begin_turn(self, prompts: Sequence[Sequence[int]]) -> list[Turn]:
        if self._latest is None:
            self._latest = [self._first(row, prompt) for row, prompt in enumerate(prompts)]
            self._going = list(range(len(prompts)))
            return list(self._latest)
        earlier, self._going = iter(self._going), []
        for prompt in prompts:  # they come in the order of their rows
            row = next((row for row in earlier if _begins(prompt, self._latest[row].tokens)), None)
            if row is None:
                raise InputError("routelake cannot follow a turn whose prompt does not continue a rollout's tokens")
            last = self._latest[row]
            self._latest[row] = replace(
                last,
                key=f"{last.episode}/{last.number + 1}",
                parent=last.key,
                start=len(last.tokens) - 1,
                number=last.number + 1,
                tokens=list(prompt),
            )
            self._going.append(row)
        return [self._latest[row] for row in self._going]

    def end_turn(self, completions: Sequence[Sequence[int]]) -> None:
        assert self._latest is not None
        for row, completion in zip(self._going, completions, strict=True):
            self._latest[row] = replace(self._latest[row], tokens=[*self._latest[row].tokens, *completion])

    def keys(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The last turn of each row, given its tokens as TRL keeps them, which may be cut.

        Of two rows that were equal so far, the first was taken to go on. It may have been the second.
        """
        free, keys = dict(enumerate(self._latest or ())), [""] * len(sequences)
        for row in sorted(range(len(sequences)), key=lambda row: -len(sequences[row])):
            fitting = (each for each in (row, *free) if each in free and _begins(free[each].tokens, sequences[row]))
            keys[row] = free.pop(next(fitting, row if row in free else next(iter(free)))).key
        return keys

    def _first(self, row: int, prompt: Sequence[int]) -> Turn:
        number, sample = divmod(self._first_row + row, self._group_size)
        group = f"{self._prefix}-{number}"
        key = f"{group}#{sample}"  # as a server names the samples of one request
        return Turn(key, group, self._labels[row], key if self._has_tools else None, tokens=list(prompt))


def _begins(tokens: Sequence[int], start: Sequence[int]) -> bool:
    return list(tokens[: len(start)]) == list(start)
