"""A hot tier's URL: mooncake://MASTER:PORT?protocol=rdma&device=mlx5_0&memory_mib=1024"""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from routelake import validation
from routelake.errors import InputError

_OPTIONS = ("protocol", "device", "memory_mib")
_PROTOCOLS = ("tcp", "rdma", "efa")


@dataclass(frozen=True)
class HotAddress:
    master: str
    port: int
    protocol: str = "tcp"
    device: str = ""  # RDMA devices, with commas between them. With none, Mooncake looks for them.
    memory_mib: int = 1024  # what each writing process lends to the tier

    @classmethod
    def parse(cls, url: str) -> "HotAddress":
        try:
            parts = urlsplit(validation.text("hot_tier", url))
            port, options = parts.port, dict(parse_qsl(parts.query, keep_blank_values=True))
        except ValueError as error:
            raise InputError(f"hot_tier must be a URL such as mooncake://master:50051, not {url!r}: {error}") from None
        if parts.scheme != "mooncake" or not parts.hostname or parts.path.strip("/") or parts.username:
            raise InputError(f"hot_tier must be a URL such as mooncake://master:50051, not {url!r}")
        if unknown := sorted(set(options).difference(_OPTIONS)):
            raise InputError(f"hot_tier has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
        protocol, device = options.get("protocol", cls.protocol), options.get("device", "")
        if protocol not in _PROTOCOLS:
            raise InputError(f"the hot tier's protocol must be one of {', '.join(_PROTOCOLS)}, not {protocol!r}")
        if device and protocol == "tcp":
            raise InputError(f"the hot tier's device={device} would not be used over TCP: add protocol=rdma")
        memory = validation.spelt_number(options.get("memory_mib", str(cls.memory_mib)))
        if memory is None or 0 < memory < 16:
            raise InputError(f"the hot tier's memory_mib must be 0, or 16 or more, not {options['memory_mib']!r}")
        return cls(parts.hostname, port or 50051, protocol, device, memory)
