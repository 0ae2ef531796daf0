"""Wrappers around the methods of one object. Classes are never changed, and a copy or a pickle has no wrapper."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from routelake.errors import InputError

Wrapper = Callable[..., Any]

_ABSENT: Any = object()


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)` from now on."""
    wrapped(owner, name, wrapper).__enter__()


class wrapped:
    """`wrap`, for the length of a `with` block. Blocks may end in any order.

    Wrappers of one method nest. Of those that share a `role`, only the latest runs. A wrapper that stops
    torch.compile is not `traceable`.
    """

    def __init__(
        self, owner: Any, name: str, wrapper: Wrapper, *, role: Hashable = None, traceable: bool = True
    ) -> None:
        self._owner, self._name = owner, name
        self._entry = role or object(), partial(_closure if traceable else partial, wrapper)

    def __enter__(self) -> None:
        self._patches = _Patches.of(self._owner, self._name)
        self._patches.add(self._name, self._entry)

    def __exit__(self, *exception: object) -> None:
        self._patches.remove(self._name, self._entry)


class _Patches:
    """The wrappers of one object. It stands in as that object's `__getstate__`, which `copy` and `pickle` ask."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._entries: dict[str, list[tuple[Hashable, Wrapper]]] = {}
        self._originals: dict[str, Wrapper] = {}
        self._before: dict[str, Any] = {}  # what the object's own dict held under each name that we have taken
        self._take("__getstate__")
        vars(owner)["__getstate__"] = self
        if hasattr(type(owner), "__deepcopy__"):  # which need not ask for the state, as in a parametrized module
            self._take("__deepcopy__")
            vars(owner)["__deepcopy__"] = self._deep_copy

    @classmethod
    def of(cls, owner: Any, name: str) -> "_Patches":
        if getattr(owner, name, None) is None:
            package = type(owner).__module__.partition(".")[0]
            raise InputError(f"this release of {package} is not supported: {type(owner).__name__} has no {name}")
        known = vars(owner).get("__getstate__")
        return known if isinstance(known, cls) else cls(owner)

    def add(self, name: str, entry: tuple[Hashable, Wrapper]) -> None:
        if name not in self._entries:
            self._take(name)
        self._entries.setdefault(name, []).append(entry)
        self._install(name)

    def remove(self, name: str, entry: tuple[Hashable, Wrapper]) -> None:
        self._entries[name].remove(entry)
        if self._entries[name]:
            self._install(name)
            return
        del self._entries[name]
        _restore(vars(self._owner), {name: self._before.pop(name)} | ({} if self._entries else self._before))

    def __call__(self) -> Any:
        state = self._originals["__getstate__"]()
        return _restore(dict(state), self._before) if isinstance(state, dict) else state

    def _deep_copy(self, memo: dict[int, Any]) -> Any:
        for name in self._before:  # so that the wrappers, and all that they hold, are not copied
            memo[id(vars(self._owner)[name])] = None
        memo[id(_ABSENT)] = _ABSENT
        clone = self._originals["__deepcopy__"](memo)
        _restore(clone.__dict__, {name: copy.deepcopy(value, memo) for name, value in self._before.items()})
        return clone

    def _take(self, name: str) -> None:
        self._originals[name], self._before[name] = getattr(self._owner, name), vars(self._owner).get(name, _ABSENT)

    def _install(self, name: str) -> None:
        method = self._originals[name]
        for around in dict(self._entries[name]).values():
            method = around(method)
        vars(method)["__wrapped__"] = self._originals[name]  # transformers reads the signatures of its own methods
        vars(self._owner)[name] = method


def _closure(wrapper: Wrapper, original: Wrapper) -> Wrapper:
    """`partial(wrapper, original)` as a function. torch.compile knows that by its code, and a partial by its id."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    for name, value in before.items():
        if value is _ABSENT:
            attributes.pop(name, None)
        elif name in attributes:
            attributes[name] = value
    return attributes
