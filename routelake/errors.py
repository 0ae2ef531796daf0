"""Every error that routelake raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class RouteLakeError(Exception):
    """The base of all our errors."""


class InputError(RouteLakeError, ValueError):
    """An argument, a file or a model is not acceptable. Nothing of that call was stored."""


class NotFoundError(RouteLakeError, KeyError):
    """A run or a request is not in the lake."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


class IncompleteError(RouteLakeError, TimeoutError):
    """A read waited for a request, which is there but did not become complete in time."""


class ConflictError(RouteLakeError):
    """A request's segments disagree on its tokens."""


class StorageError(RouteLakeError, OSError):
    """The store refused a call, or could not be reached."""


class FormatError(RouteLakeError):
    """A file is damaged, or of a newer format version."""


class MissingExtraError(RouteLakeError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of another package into one line that names the extra to install.

    Of nested blocks the outermost decides, since an inner one's extra would bring only a part of what is needed.
    """
    try:
        yield
    except (ModuleNotFoundError, MissingExtraError) as error:
        raise MissingExtraError(
            f"{error.name} is not installed: install routelake with its '{extra}' extra, as routelake[{extra}]",
            name=error.name,
        ) from error
