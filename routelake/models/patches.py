"""Wrappers around the methods of one object. Classes are never changed, and a copy or a pickle has no wrapper."""

import copy
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

from routelake.errors import InputError

Wrapper = Callable[..., Any]
Patch = tuple[Any, str, Wrapper]  # an object, the name of its method, and the wrapper
_Entry = tuple[Hashable, Wrapper, Wrapper]  # a role, what binds the wrapper to the original, and the wrapper

_ABSENT: Any = object()


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)` from now on."""
    wrapped(owner, name, wrapper).__enter__()


class wrapped_all:
    """`wrap` of each patch, for the length of a `with` block. Blocks may end in any order.

    Wrappers of one method nest. Of those that share a `role`, only the latest runs. A wrapper that stops
    torch.compile is not `traceable`.
    """

    def __init__(self, patches: Iterable[Patch], *, role: Hashable = None, traceable: bool = True) -> None:
        self._patches, self._role, self._bind = patches, role, _closure if traceable else partial
        self._added: list[tuple[_Patches, str, _Entry]] = []

    def __enter__(self) -> None:
        try:
            for owner, name, wrapper in self._patches:
                known = owner.__dict__.get("__getstate__")
                patches = known if type(known) is _Patches else _Patches(owner)
                entry = self._role or object(), self._bind, wrapper
                patches.add(name, entry)
                self._added.append((patches, name, entry))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        while self._added:
            patches, name, entry = self._added.pop()
            patches.remove(name, entry)


def wrapped(owner: Any, name: str, wrapper: Wrapper, *, role: Hashable = None, traceable: bool = True) -> wrapped_all:
    return wrapped_all([(owner, name, wrapper)], role=role, traceable=traceable)


class _Patches:
    """The wrappers of one object. It stands in as that object's `__getstate__`, which `copy` and `pickle` ask.

    Replay makes two for each layer at every block, so what the usual case does not need is left undone.
    """

    __slots__ = ("_attributes", "_before", "_entries", "_originals", "_owner")

    def __init__(self, owner: Any) -> None:
        self._owner, self._attributes = owner, owner.__dict__
        self._entries: dict[str, list[_Entry]] = {}
        self._originals: dict[str, Wrapper] = {}
        self._before: dict[str, Any] = {}  # what the object's own dict held under each name that we have taken

    def add(self, name: str, entry: _Entry) -> None:
        if name in self._entries:
            self._entries[name].append(entry)
            self._install(name)
            return
        if (original := getattr(self._owner, name, None)) is None:
            kind = type(self._owner)
            package = kind.__module__.partition(".")[0]
            raise InputError(f"this release of {package} is not supported: {kind.__name__} has no {name}")
        if not self._entries:
            self._take("__getstate__", self._owner.__getstate__, self)
            if _has_deep_copy(self._owner.__class__):  # which need not ask for the state, as in a parametrized module
                self._take("__deepcopy__", self._owner.__deepcopy__, self._deep_copy)
        self._entries[name] = [entry]
        method = entry[1](entry[2], original)
        method.__wrapped__ = original  # transformers reads the signatures of its own methods
        self._take(name, original, method)

    def remove(self, name: str, entry: _Entry) -> None:
        if len(self._entries) == len(self._entries[name]) == 1:
            _restore(self._attributes, self._before)
            return
        self._entries[name].remove(entry)
        if self._entries[name]:
            self._install(name)
        else:
            del self._entries[name]
            _restore(self._attributes, {name: self._before.pop(name)})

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

    def _take(self, name: str, original: Wrapper, ours: Any) -> None:
        self._originals[name], self._before[name] = original, self._attributes.get(name, _ABSENT)
        self._attributes[name] = ours

    def _install(self, name: str) -> None:
        method = self._originals[name]
        for _, bind, wrapper in {entry[0]: entry for entry in self._entries[name]}.values():
            method = bind(wrapper, method)
        vars(method)["__wrapped__"] = self._originals[name]
        self._attributes[name] = method


@lru_cache(256)
def _has_deep_copy(kind: type) -> bool:
    return hasattr(kind, "__deepcopy__")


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
