"""The one option that turns routelake on in a trainer."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from routelake import validation
from routelake.errors import InputError
from routelake.lake.internal import Settings as UpkeepSettings
from routelake.lake.internal import join_run
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape

_CHOICES = {"mode": ("replay", "measure"), "missing": ("stop", "native")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    lake: str
    run: str
    mode: Literal["replay", "measure"] = "replay"
    missing: Literal["stop", "native"] = "stop"  # what to do about routing that is missing or late
    timeout: float = 60.0  # seconds after which it is late
    upkeep: bool = True
    keep_steps: int | None = None
    keep_for: float | str | None = None
    keep_bytes: int | str | None = None
    rollup_labels: tuple[str, ...] | None = None
    engine: Mapping[str, Any] = field(default_factory=dict)  # more options for the engine's plugin

    @classmethod
    def read(cls, given: Any, default_run: str | None = None) -> Self:
        """From a mapping of the fields, or from the lake's URL alone."""
        if isinstance(given, str | os.PathLike):
            given = {"lake": given}
        if not isinstance(given, Mapping):
            raise InputError(f"routelake's settings must be a mapping or a lake's URL, not {given!r}")
        names = [each.name for each in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"routelake has no setting {unknown[0]!r}; it takes {', '.join(names)}")
        chosen = {"run": default_run} | {name: value for name, value in given.items() if value is not None}
        for name in ("lake", "run"):
            if (value := chosen.get(name)) is None:
                raise InputError(f"routelake's settings name no {name}")
            chosen[name] = validation.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        # A team that only measures has not asked for anything that could stop its training.
        chosen.setdefault("missing", "native" if chosen.get("mode") == "measure" else "stop")
        for name, choices in _CHOICES.items():
            if chosen.get(name, choices[0]) not in choices:
                raise InputError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {chosen[name]!r}")
        checks: dict[str, Any] = {
            "timeout": validation.seconds,
            "upkeep": validation.flag,
            "rollup_labels": lambda name, value: tuple(validation.texts(name, value)),
            "engine": _engine_options,
        }
        arguments: dict[str, Any] = {
            name: checks[name](name, value) if name in checks else value for name, value in chosen.items()
        }
        settings = cls(**arguments)
        # Now, and not only when upkeep starts, which is after the engines have, and after the rewind.
        UpkeepSettings.checked(settings.keep_steps, settings.keep_for, settings.keep_bytes, every=1, grace=0)
        if settings.timeout == math.inf:
            raise InputError("timeout must be finite: the other processes cannot wait for ever")
        if settings.retention and not settings.upkeep:
            raise InputError(f"{next(iter(settings.retention))} needs upkeep, which is off")
        return settings

    @property
    def replays(self) -> bool:
        return self.mode == "replay"

    @property
    def retention(self) -> dict[str, Any]:
        """Keywords for `Run.upkeep`."""
        rules = {"keep_steps": self.keep_steps, "keep_for": self.keep_for, "keep_bytes": self.keep_bytes}
        return {name: value for name, value in rules.items() if value is not None}

    def engine_option(self) -> dict[str, Any]:
        """The option of vLLM's or SGLang's plugin, as plain JSON values. Validation has no tags, and is left out."""
        labels = {} if self.rollup_labels is None else {"rollup_labels": list(self.rollup_labels)}
        return {"lake": self.lake, "run": self.run, "only_tagged": True, **labels, **self.engine}

    def open_lake(self) -> Lake:
        return Lake(self.lake, hot_tier=self.engine.get("hot_tier"))

    def open_run(self, shape: ModelShape, model: str | None = None) -> Run:
        shares = self.engine.get("share_prefixes") is not False
        return join_run(self.open_lake(), self.run, shape, self.rollup_labels, model or None, shares)


def _engine_options(name: str, options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise InputError(f"{name} must be a mapping of the plugin's options, not {options!r}")
    if own := sorted(options.keys() & {"lake", "run", "rollup_labels", "only_tagged", "branch"}):
        raise InputError(f"{name} cannot have a {own[0]!r} of its own: the trainer decides that")
    return dict(options)
