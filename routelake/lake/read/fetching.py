"""Reading routing by plans. The catalog is read only once a plan's files are gone."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, overload

from routelake import validation
from routelake.errors import FormatError, InputError, NotFoundError, RouteLakeError
from routelake.lake.read import assembly
from routelake.lake.read.outdated_plans import is_uncommitted, relocated
from routelake.lake.read.plan import Origin, Plan, checked_plans
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.snapshot import Positions, check_layers, check_positions
from routelake.lake.routing import Routing
from routelake.lake.store import Store, open_store

if TYPE_CHECKING:
    from routelake.lake.lake import Lake

logger = logging.getLogger("routelake")

_ENDPOINT_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE")


@overload
def fetch(
    plans: Iterable[Plan],
    layers: Iterable[int] | None = None,
    positions: Positions = None,
    *,
    missing_ok: Literal[False] = False,
    lake: "Lake | None" = None,
) -> list[Routing]: ...
@overload
def fetch(
    plans: Iterable[Plan | None],
    layers: Iterable[int] | None = None,
    positions: Positions = None,
    *,
    missing_ok: bool,
    lake: "Lake | None" = None,
) -> list[Routing | None]: ...
def fetch(
    plans: Iterable[Plan | None],
    layers: Iterable[int] | None = None,
    positions: Positions = None,
    *,
    missing_ok: bool = False,
    lake: "Lake | None" = None,
) -> Sequence[Routing | None]:
    """The routing of each plan, in any process. `layers` and `positions` are those of `Run.get_many`.

    With `missing_ok`, None stands for a plan that is None, a request that is gone, and one whose segments disagree.
    Give `lake` if this process reaches the lake by another URL, or if its URL holds a password, which plans leave out.
    """
    listed = checked_plans(plans, validation.flag("missing_ok", missing_ok))
    slices = check_positions(positions, len(listed))
    layers = list(layers) if isinstance(layers, Iterable) else layers
    by_run: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for index, plan in enumerate(listed):
        if plan is not None:
            by_run[plan._origin.url, plan._origin.uid].append(index)
    routings: list[Routing | None] = [None] * len(listed)
    for indices in by_run.values():
        origin = listed[indices[0]]._origin
        chosen = check_layers(layers, origin.shape, origin.run)
        results = read_plans(_fetcher_for(origin, lake), [(listed[index], slices[index]) for index in indices], chosen)
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, Routing):
                routings[index] = result
            elif missing_ok:
                logger.warning("%s", result)
            else:
                raise result
    return routings


def read_plans(
    fetcher: Fetcher, wanted: Sequence[tuple[Plan, slice]], layers: tuple[int, ...]
) -> list[Routing | RouteLakeError]:
    """Plans of one run. A request that is gone, or a conflict, gives its error and costs the others nothing."""
    if not wanted:
        return []
    maps = {plan: plan._map for plan, _ in wanted}
    while True:
        live = [(maps[plan], part) for plan, part in wanted if plan in maps]
        try:
            results = iter(assembly.read_each(fetcher, wanted[0][0].shape, live, layers))
            break
        except FormatError:
            before, maps = maps, relocated(fetcher, list(maps))
            if maps == before:
                raise
    return [next(results) if plan in maps else _gone(plan) for plan, _ in wanted]


def _gone(plan: Plan) -> NotFoundError:
    if is_uncommitted(plan):
        cause = "it was deleted, or its writer has not committed it"
        return NotFoundError(f"request {plan.request_id!r} of run {plan.run!r} has left the hot tier, and {cause}")
    return NotFoundError(f"request {plan.request_id!r} of run {plan.run!r} was deleted after its plan was made")


def _fetcher_for(origin: Origin, lake: "Lake | None") -> Fetcher:
    if lake is not None:
        if not isinstance(store := getattr(lake, "_store", None), Store):
            raise InputError(f"lake must be a routelake.Lake, not {lake!r}")
        return _fetcher_of(store)
    if origin.url is None:
        raise InputError(
            f"the URL of the lake of run {origin.run!r} may hold a secret, so its plans leave it out: "
            "give fetch lake=routelake.Lake(url)"
        )
    return _fetcher_of(_store_at(origin.url, origin.hot_tier, *map(os.environ.get, _ENDPOINT_SETTINGS)))


@lru_cache(8)
def _store_at(url: str, hot_tier: str | None, *settings: str | None) -> Store:
    """Kept, with its connections, for as long as the URL means the same."""
    store = open_store(url)
    store.hot_tier = store.hot_tier or hot_tier  # this process's own setting may name other RDMA devices
    return store


_fetcher_of = lru_cache(8)(Fetcher)
