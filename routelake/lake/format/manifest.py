"""run.json: a run's format version, shape and options, fixed when the run is created or upgraded."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from routelake import validation
from routelake.errors import FormatError, InputError
from routelake.lake.format.keys import RunKeys, new_uid, run_folder
from routelake.lake.format.versions import NEWEST, VERSIONS, FormatVersion
from routelake.lake.shape import ModelShape
from routelake.validation import whole_number


@dataclass(frozen=True)
class Manifest:
    name: str
    shape: ModelShape
    partitioning: str = "bucket"
    buckets: int = 4
    keep_order: bool = True
    ranked: bool = False
    rollup_labels: tuple[str, ...] = ()
    model: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    uid: str = field(default_factory=new_uid)
    format_version: int = NEWEST.number
    share_prefixes: bool = False

    def __post_init__(self) -> None:
        validation.text("a run's name", self.name)
        if not isinstance(self.shape, ModelShape):
            raise InputError(f"shape must be a routelake.ModelShape, not {self.shape!r}")
        if self.partitioning not in ("bucket", "request"):
            raise InputError(f"partitioning must be 'bucket' or 'request', not {self.partitioning!r}")
        for name in ("keep_order", "ranked", "share_prefixes"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.ranked and not self.keep_order:
            raise InputError("ranked=True needs keep_order=True: sorted ids have no top slot")
        if self.model is not None:
            validation.text("model", self.model)
        try:
            metadata = json.loads(json.dumps(dict(self.metadata), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"metadata must be a mapping that JSON can hold: {error}") from error
        object.__setattr__(self, "metadata", metadata)
        object.__setattr__(self, "buckets", whole_number("buckets", self.buckets, 1, 4096))
        object.__setattr__(
            self, "rollup_labels", tuple(sorted(set(validation.texts("rollup_labels", self.rollup_labels))))
        )

    @property
    def version(self) -> FormatVersion:
        return VERSIONS[self.format_version]

    @property
    def keys(self) -> RunKeys:
        return RunKeys(run_folder(self.name), self.uid)

    def encode(self) -> bytes:
        values = asdict(self)
        content = {name: values[name] for name in ("format_version", *self.version.options)}
        return json.dumps(content | {"crc": _crc(content)}).encode()

    @classmethod
    def decode(cls, data: bytes, location: str) -> "Manifest":
        try:
            stored = json.loads(data)
            if (number := stored["format_version"]) > NEWEST.number:
                raise FormatError(
                    f"{location} has format version {number}, "
                    f"and this routelake reads up to version {NEWEST.number}: upgrade routelake"
                )
            if stored["crc"] != _crc(stored):
                raise ValueError("it fails its checksum")
            stored["shape"] = ModelShape(*(stored["shape"][part.name] for part in fields(ModelShape)))
            return cls(format_version=number, **{name: stored[name] for name in VERSIONS[number].options})
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{location} is damaged: {error!r}") from error


def lacks_its_end(data: bytes) -> bool:
    """Whether this is only the beginning of a manifest, with zeros at most where the rest should be."""
    written, opening = data.rstrip(b"\0"), b'{"format_version": '
    try:
        json.loads(written)
    except ValueError:
        return opening.startswith(written[: len(opening)]) and not re.search(rb'"crc": \d+\D', written)
    return False


def _crc(content: Mapping[str, Any]) -> int:
    """Over what decides which files are read and how: one flipped digit there would give wrong routing."""
    shape = content["shape"]
    numbers = [shape["num_layers"], shape["num_experts"], shape["top_k"], *shape["moe_layers"]]
    return zlib.crc32(" ".join(map(str, [content["uid"], *numbers])).encode())
