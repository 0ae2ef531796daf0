"""A plan: where one request's routing lies, for a process that reads no catalog."""

import pickle
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from itertools import islice, pairwise
from typing import Any

from routelake.errors import InputError
from routelake.lake.format.token_file import TokenFile
from routelake.lake.read.request_map import RequestMap, Span, Stretch
from routelake.lake.shape import ModelShape
from routelake.validation import whole_number

UNCOMMITTED = "~"  # the writer in the id of an entry that is only in the hot tier. Its sequence is its `captured_at`.

_BLOCK_PLANS = 32

# An fsspec URL may hold a password before its host, or a token in its query.
_MAY_HOLD_A_SECRET = re.compile(r"(?!s3://|/).*(://[^/@]*:.*@|\?)", re.DOTALL)


@dataclass(frozen=True)
class Origin:
    """The run that plans were made from."""

    shape: ModelShape
    url: str | None  # None if it may hold a secret
    run: str
    uid: str
    attempt: int
    hot_tier: str | None = None

    @staticmethod
    def public(url: str) -> str | None:
        return None if _MAY_HOLD_A_SECRET.match(url) else url


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """Made by `Run.locate`, and read by `routelake.fetch`. It stands for the request as it was when it was located."""

    _origin: Origin
    _map: RequestMap

    @property
    def request_id(self) -> str:
        return self._map.request_id

    @property
    def num_tokens(self) -> int:
        return self._map.num_tokens

    @property
    def complete(self) -> bool:
        return self._map.complete

    @property
    def step(self) -> int | None:
        return self._map.step

    @property
    def group(self) -> str | None:
        return self._map.group

    @property
    def episode(self) -> str | None:
        return self._map.episode

    @property
    def run(self) -> str:
        return self._origin.run

    @property
    def attempt(self) -> int:
        """The run's attempt when the plan was made."""
        return self._origin.attempt

    @property
    def shape(self) -> ModelShape:
        return self._origin.shape

    def __repr__(self) -> str:
        return f"Plan({self.request_id!r} of run {self.run!r}, {self.num_tokens} tokens, complete={self.complete})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _only_plan, (_packed([self]),)


class PackedPlans:
    """Many plans, in about 50 bytes each. Forked workers share those bytes, where they would each copy objects."""

    def __init__(self, plans: Iterable[Plan]) -> None:
        left = iter(plans)
        self._blocks = [_packed(block) for block in iter(lambda: list(islice(left, _BLOCK_PLANS)), [])]

    def __iter__(self) -> Iterator[Plan]:
        return (_plan(*values) for block in self._blocks for values in _values(block))

    def take(self, indices: Iterable[int]) -> list[Plan]:
        values = cache(lambda block: _values(self._blocks[block]))
        return [_plan(*values(index // _BLOCK_PLANS)[index % _BLOCK_PLANS]) for index in indices]


def _packed(plans: list[Plan]) -> bytes:
    """As plain tuples, compressed: plans often travel one by one, and a request's turns repeat much text."""
    origins = {id(plan._origin): plan._origin for plan in plans}
    plain = {key: astuple(origin) for key, origin in origins.items()}
    values = []
    for plan in plans:
        request: Any = plan._map
        stretches = [tuple(each._replace(file=(*vars(each.file).values(),))) for each in request.stretches]
        request = request._replace(stretches=stretches, spans=list(map(tuple, request.spans)))
        values.append((plain[id(plan._origin)], tuple(request)))
    return zlib.compress(pickle.dumps(values), 1)


def _values(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed))


def _only_plan(packed: bytes) -> Plan:
    return _plan(*_values(packed)[0])


def _plan(origin: tuple[Any, ...], values: tuple[Any, ...]) -> Plan:
    request: Any = RequestMap(*values)
    stretches: Any = map(Stretch._make, request.stretches)
    stretches = [each._replace(file=TokenFile(*each.file)) for each in stretches]
    return Plan(_origin(*origin), request._replace(stretches=stretches, spans=list(map(Span._make, request.spans))))


@lru_cache(16)  # a shape's checks take longer than the rest of a plan
def _origin(shape: tuple[Any, ...], *others: Any) -> Origin:
    return Origin(ModelShape(*shape), *others)


def checked_plans(plans: Any, none_ok: bool) -> list[Any]:
    if not isinstance(plans, Iterable) or isinstance(plans, str | bytes):
        raise InputError(f"plans must be a list of what run.locate returns, not {plans!r}")
    listed = list(plans)
    for plan in listed:
        if not isinstance(plan, Plan) and not (plan is None and none_ok):
            hint = "; with missing_ok=True, None gives None" if plan is None else ""
            raise InputError(f"a plan must come from run.locate, not be {plan!r}{hint}")
    return listed


def split_plans(plans: Iterable[Plan | None], parts: int) -> list[list[int]]:
    """The plans' indices in `parts` lists, whose lengths differ by one at most, and which share few bytes.

    A read fetches whole row groups of about 4,096 tokens, so short requests are best read with their neighbours.
    """
    listed, parts = checked_plans(plans, none_ok=True), whole_number("parts", parts, 1)
    order = sorted(range(len(listed)), key=lambda index: _place(listed[index]))
    return [order[low:high] for low, high in pairwise(-(-len(order) * part // parts) for part in range(parts + 1))]


def _place(plan: Plan | None) -> tuple[str, int]:
    """Of the stretch that ends last: the others may be shared with requests elsewhere."""
    if plan is None:
        return "", 0
    last = max(plan._map.stretches, key=lambda stretch: stretch.stop)
    return last.file.file, last.row
