"""The what-if of `routelake placement`, as a chart's rows."""

import shlex
from collections.abc import Mapping
from typing import Any

from routelake.dashboard.charts import Answer, Canceller
from routelake.dashboard.live import LiveLake
from routelake.errors import InputError
from routelake.query.computed_load import LoadFilter
from routelake.query.placement import plan_placement

_COLUMNS = ["layer", "before", "round_robin", "after", "fitted_to", "judged_on", "experts"]
_LAST_STEP = 2**63 - 1


def what_if(live: LiveLake, values: Mapping[str, Any], canceller: Canceller) -> Answer:
    """A row for each layer. A dense one has only `experts`, since SGLang's map needs a row for it too."""
    if absent := [name for name in ("run", "ranks", *["label"] * ("value" in values)) if name not in values]:
        raise InputError(f"the chart placement needs a value for {absent[0]}")
    run = live.find(values["run"], 0)
    if run.tables.snapshot.state.timeline.abandoned:
        raise InputError(f"a placement is fitted to a run as it is now: choose {run.run.name!r}")
    in_steps = "first_step" in values or "last_step" in values
    wanted = LoadFilter(
        steps=[(values.get("first_step", 0), values.get("last_step", _LAST_STEP))] if in_steps else (),
        labels={values["label"]: values["value"]} if "value" in values else {},
        **{name: values[name] for name in ("phase", "since", "until") if name in values},
    )
    with live.cursor([run]) as cursor:
        canceller.watch(cursor)
        planned = plan_placement(cursor, run.tables.snapshot, values["ranks"], values.get("slots"), wanted)
    judged = zip(planned.before.tolist(), planned.round_robin.tolist(), planned.after.tolist(), strict=True)
    by_layer = dict(zip(planned.shape.moe_layers, judged, strict=True))
    rows = [
        (layer, *by_layer.get(layer, (None,) * 3), planned.fitted_to, planned.judged_on, experts)
        for layer, experts in enumerate(planned.physical_to_logical_map().tolist())
    ]
    return Answer(_COLUMNS, rows)


def command(lake: str, values: Mapping[str, Any]) -> str:
    """What gives the same figures in a terminal."""
    flags = {name: values[name] for name in ("run", "ranks", "slots", "phase", "since", "until") if name in values}
    if "first_step" in values or "last_step" in values:
        flags["steps"] = f"{values.get('first_step', 0)}-{values.get('last_step', '')}"
    if "value" in values:
        flags["label"] = f"{values['label']}={values['value']}"
    words = (word for name, value in flags.items() for word in (f"--{name}", str(value)))
    return shlex.join(["routelake", "placement", lake, *words, "-o", "placement.json"])
