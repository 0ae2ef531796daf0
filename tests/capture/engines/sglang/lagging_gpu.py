"""SGLang's server, on a GPU that lags behind the host as it does under a large model. A tiny one would hide races."""

import runpy

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

CYCLES = 8_000_000  # about 4 ms


def forward_slowly(original, *arguments, **keywords):
    """The wait after the pass lets the scheduler's stream run ahead of whatever reads that pass's tensors."""
    torch.cuda._sleep(CYCLES)
    output = original(*arguments, **keywords)
    torch.cuda._sleep(CYCLES)
    return output


# The scheduler's process imports this module too.
HookRegistry.register(
    "sglang.srt.model_executor.model_runner.ModelRunner._forward_raw", forward_slowly, HookType.AROUND
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
