"""The one option that turns a plugin on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from routelake import validation
from routelake.errors import InputError
from routelake.lake.format.versions import VERSIONS
from routelake.lake.internal import join_run
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape

_WRITER_OPTIONS = ("source", "batch_bytes", "batch_age", "max_bytes", "spool_bytes", "spool_folder")


@dataclass(frozen=True, kw_only=True)
class Options:
    lake: str
    run: str
    hot_tier: str | None = None
    share_prefixes: bool = True  # in a new run
    rollup_labels: tuple[str, ...] | None = None
    branch: bool = False  # store a turn whose history has changed as a branch, and not as a conflict
    only_tagged: bool = False  # leave out the requests that carry no tags, such as health checks and evaluations
    untested_version: bool = False  # start in a release of the engine that routelake has not been run in
    staging_bytes: int = 256 * 2**20
    source: str | None = None
    batch_bytes: int | None = None
    batch_age: float | None = None
    max_bytes: int | None = None
    spool_bytes: int | None = None
    spool_folder: str | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        given = known_keys("routelake's option", given, [field.name for field in fields(cls)])
        for name in ("lake", "run"):
            if name not in given:
                raise InputError(f"routelake's option needs both a lake and a run, and has no {name!r}")
            given[name] = validation.text(name, given[name])
        if "rollup_labels" in given:
            given["rollup_labels"] = tuple(validation.texts("rollup_labels", given["rollup_labels"]))
        for name in given.keys() & {"share_prefixes", "branch", "only_tagged", "untested_version"}:
            given[name] = validation.flag(name, given[name])
        validation.whole_number("staging_bytes", given.get("staging_bytes", 1), 1)
        return cls(**given)

    def open_run(self, shape: ModelShape, model: str) -> Run:
        lake = Lake(self.lake, hot_tier=self.hot_tier)
        run = join_run(lake, self.run, shape, self.rollup_labels, model, self.share_prefixes)
        if self.branch and run.format_version == 1:
            raise VERSIONS[1].refuse("branches")
        return run

    def for_writer(self) -> dict[str, Any]:
        return {name: value for name in _WRITER_OPTIONS if (value := getattr(self, name)) is not None}


def known_keys(what: str, given: Any, names: list[str]) -> dict[str, Any]:
    """The members of a JSON object that are not null."""
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a JSON object, not {given!r}")
    for name in given:
        if name not in names:
            raise InputError(f"{what} has no {name!r}; it takes {', '.join(names)}")
    return {name: value for name, value in given.items() if value is not None}
