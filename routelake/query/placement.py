"""A placement of experts that is fitted to part of a run's load, and judged on the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from routelake.errors import InputError
from routelake.lake.internal import Snapshot
from routelake.lake.shape import ModelShape
from routelake.query import placement_fit
from routelake.query.computed_load import Load, LoadFilter, load_by_requests, load_over_time
from routelake.query.placement_fit import Floats, Ints
from routelake.validation import whole_number

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_SLOTS = 4096  # the fit compares every pair
_HELD_OUT_SHARE = 0.25
_EVERYTHING = LoadFilter()


@dataclass(frozen=True, eq=False)
class Placement:
    """The three kinds of balancedness are by MoE layer [L], as the mean over the held-out parts."""

    shape: ModelShape
    ranks: int
    experts: Ints  # in each slot [L, slots]; rank r holds the r-th of equal runs of slots
    fitted_to: str  # in words, such as "steps 0-74"
    judged_on: str
    before: Floats  # each rank holds a run of neighbouring experts, which is the engines' default
    round_robin: Floats
    after: Floats

    @property
    def slots(self) -> int:
        return int(self.experts.shape[1])

    def physical_to_logical_map(self) -> Ints:
        """[all layers, slots]. SGLang wants every expert in a dense layer's row too."""
        rows = np.tile(np.arange(self.slots) % self.shape.num_experts, (self.shape.num_layers, 1))
        rows[list(self.shape.moe_layers)] = self.experts
        return rows


@dataclass(frozen=True)
class _Part:
    loads: list[Load]
    name: str


def plan_placement(
    connection: "DuckDBPyConnection",
    snapshot: Snapshot,
    ranks: int,
    slots: int | None = None,
    wanted: LoadFilter = _EVERYTHING,
    test_steps: Sequence[tuple[int, int]] = (),
) -> Placement:
    """`connection` shows `snapshot`. The fit is to `wanted.steps`, less the steps that it is judged on.

    Those are `test_steps`, or else the later steps, or else the earlier ones. If that leaves none, they are the newest
    quarter. A run without steps is split by time, and one with a single step or minute by request.
    """
    shape = snapshot.manifest.shape
    slots = _check_slots(shape, ranks, slots)
    fitted, judged = _split(connection, snapshot, wanted, test_steps)
    experts, held_out = placement_fit.fit(np.stack(fitted.loads), ranks, slots), np.stack(judged.loads)

    def judge(held: Ints, rank_of_slot: Ints) -> Floats:
        return np.asarray(placement_fit.balancedness(held_out, held, rank_of_slot).mean(axis=0))

    in_order = np.tile(np.arange(shape.num_experts), (shape.num_moe_layers, 1))
    in_turn = in_order[0] % ranks
    return Placement(
        shape,
        ranks,
        experts,
        fitted.name,
        judged.name,
        before=judge(in_order, np.sort(in_turn)),
        round_robin=judge(in_order, in_turn),
        after=judge(experts, np.arange(slots) // (slots // ranks)),
    )


def _check_slots(shape: ModelShape, ranks: int, slots: int | None) -> int:
    ranks = whole_number("ranks", ranks, 1, shape.num_experts)
    fewest = -(-shape.num_experts // ranks) * ranks
    slots = whole_number("slots", fewest if slots is None else slots)
    most = min(ranks * shape.num_experts, MAX_SLOTS)
    if slots % ranks or not fewest <= slots <= most:
        raise InputError(
            f"slots counts a layer's slots on all ranks together. For {shape.num_experts} experts on {ranks} ranks it "
            f"must be a multiple of {ranks} from {fewest} to {most}, not {slots}"
        )
    return slots


def _split(
    connection: "DuckDBPyConnection", snapshot: Snapshot, wanted: LoadFilter, test_steps: Sequence[tuple[int, int]]
) -> tuple[_Part, _Part]:
    loads = load_over_time(connection, snapshot, replace(wanted, steps=()))
    periods = [period for period in loads if period >= 0] or list(loads)
    fitted = _within(periods, wanted.steps, "to fit to") if wanted.steps else periods
    if test_steps:
        judged = _within(periods, test_steps, "to judge on")
    else:
        others = sorted(set(periods) - set(fitted))
        judged = [period for period in others if period > fitted[-1]] or others or _newest(fitted)
    fitted = sorted(set(fitted) - set(judged))
    if fitted:
        return _part(loads, fitted, periods, "earlier"), _part(loads, judged, periods, "later")
    if test_steps:
        raise InputError("the steps to judge on leave none to fit to")
    lots = load_by_requests(connection, snapshot, wanted)
    if len(lots) < 2:
        raise InputError(
            f"run {snapshot.manifest.name!r} has the load of one prompt alone, "
            "so nothing is left to judge a placement on"
        )
    held_out = _newest(list(lots))
    return (
        _Part([load for lot, load in lots.items() if lot not in held_out], "most of the requests"),
        _Part([np.sum([lots[lot] for lot in held_out], axis=0)], "the other requests"),
    )


def _within(periods: list[int], ranges: Sequence[tuple[int, int]], purpose: str) -> list[int]:
    chosen = [period for period in periods if any(first <= period <= last for first, last in ranges)]
    if not chosen:
        has = f"has load in steps {periods[0]} to {periods[-1]}" if periods[0] >= 0 else "has no steps"
        raise InputError(f"none of the steps {purpose} has load that matches: the run {has}")
    return chosen


def _newest(periods: list[int]) -> list[int]:
    return periods[-max(round(len(periods) * _HELD_OUT_SHARE), 1) :]


def _part(loads: dict[int, Load], chosen: list[int], periods: list[int], when: str) -> _Part:
    if chosen[0] < 0:
        name = f"the {when} load"
    elif len(chosen) == 1:
        name = f"step {chosen[0]}"
    elif periods.index(chosen[-1]) - periods.index(chosen[0]) == len(chosen) - 1:
        name = f"steps {chosen[0]}-{chosen[-1]}"
    else:
        name = f"{len(chosen):,} steps from {chosen[0]} to {chosen[-1]}"
    return _Part([loads[period] for period in chosen], name)
