"""Every private name of SGLang that the plugin uses. Its test_internals.py says which has moved in a new release."""

import pkgutil

from sglang.srt.managers import io_struct
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from routelake.capture.engines.sglang.internals import front_end, scheduler  # noqa: F401
from routelake.capture.engines.sglang.internals.common import HOOKS, Answer, Command


def install() -> None:
    for target in HOOKS:  # SGLang only logs a target that it cannot find
        pkgutil.resolve_name(f"sglang.srt.{target}")
    for target, hook in HOOKS.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    io_struct.hook_custom_types(Command, Answer)
