"""Whether and how to record, and what stops the start."""

import importlib.metadata
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from routelake.capture.engines.serving.options import Options
from routelake.errors import InputError, RouteLakeError

VERSIONS = ("1.0.1",)

# Those whose accepted drafts stay in their KV slots, or move through the one function that we follow.
_SPECULATION = (None, "NGRAM", "EAGLE", "EAGLE3", "NEXTN", "STANDALONE")

# Why a setting cannot be recorded, and the settings. A size counts from 2 on.
_UNSUPPORTED = {
    "no rank sees every layer's routing": ("pp_size",),
    "the router sees a step's tokens in another order, or only some": (
        "attn_cp_size",
        "enable_prefill_cp",
        "moe_dp_size",
        "enable_encoder_swa_bounded_replay",
        "enable_decoder_swa_bounded_replay",
    ),
    "a token's KV slot is not known": (
        "dcp_size",
        "enable_kv_cache_sharding",
        "enable_unified_memory",
        "enable_hisparse",
        "prefill_only_disable_kv_cache",
    ),
    "KV moves where its routing cannot follow": (
        "enable_lmcache",
        "enable_flexkv",
        "enable_unified_cache_external_linker",
        "radix_cache_backend",
        "disaggregation_decode_enable_offload_kvcache",
    ),
    "its kernels route without reporting": ("enable_nvidia_megakernel", "enable_amd_monokernel"),
    "a token is computed several times": ("dllm_algorithm",),
    "ranks change their roles while serving": ("elastic_ep_backend", "enable_pd_role_switch"),
    "it serves through processes that the plugin does not reach": ("use_ray", "grpc_mode", "SGLANG_RUST_SERVER"),
}


class RefusedStartError(SystemExit, RouteLakeError):
    """A program can catch it. Uncaught, it ends the process with one line and no traceback."""


def install() -> None:
    if (options := read_options()) is None:
        return
    if not options.untested_version:
        check_version(importlib.metadata.version("sglang"))
    try:
        from routelake.capture.engines.sglang import internals

        internals.install()
    except (ImportError, AttributeError) as error:
        raise InputError(f"this build of SGLang is not supported: {error}") from error


def read_options() -> Options | None:
    """From the environment, which SGLang's processes inherit. The two plain variables win over the JSON."""
    text = os.environ.get("ROUTELAKE_OPTIONS")
    plain = {name: value for name in ("lake", "run") if (value := os.environ.get(f"ROUTELAKE_{name.upper()}"))}
    if not text and not plain:
        return None
    try:
        given = json.loads(text or "{}")
    except ValueError as error:
        raise InputError(f"ROUTELAKE_OPTIONS is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f"ROUTELAKE_OPTIONS must be a JSON object, not {text}")
    for name in ("lake", "run"):
        if name not in given | plain:
            raise InputError(f"recording needs both a lake and a run: set ROUTELAKE_{name.upper()}")
    return Options.read(given | plain)


def check_version(version: str) -> None:
    if version.partition("+")[0] not in VERSIONS:
        raise InputError(
            f"SGLang {version} is not supported: install sglang=={VERSIONS[-1]}, "
            'or try it with "untested_version": true in ROUTELAKE_OPTIONS'
        )


def check_settings(setting: Callable[[str], Any], branch: bool = False) -> None:
    """`setting` gives the value of a server argument, or in capitals of an environment variable."""
    for reason, names in _UNSUPPORTED.items():
        for name in names:
            value = setting(name)
            if value and not (name.endswith("_size") and value == 1):
                flag = name if name.isupper() else f"--{name.replace('_', '-')}"
                given = flag if value is True else f"{flag} {value}"
                raise InputError(f"routing cannot be recorded with {given}: {reason}")
    if setting("disaggregation_mode") == "prefill" and branch:
        raise InputError("a prefill server cannot take the option branch: its keys would not be the decode server's")
    if (algorithm := setting("speculative_algorithm")) not in _SPECULATION:
        known = ", ".join(filter(None, _SPECULATION))
        raise InputError(f"routing cannot be recorded with --speculative-algorithm {algorithm}, only with {known}")


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, RouteLakeError) else repr(error)
        raise RefusedStartError(f"routelake: {cause}") from error
