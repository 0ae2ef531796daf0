"""What verl and vLLM need to accept a CPU. Every process of a job imports it, through VERL_USE_EXTERNAL_MODULES.

Nothing here touches routing.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA

from routelake.plugins.verl import AfterImport


def nothing(*args, **kwargs):
    pass


class _Index(str):
    """verl takes a device's index both for a device, and for the end of a device's name."""

    def __format__(self, specification):
        return "0"


_FIGURES = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "device_count")
_DEVICE = SimpleNamespace(
    **dict.fromkeys(["empty_cache", "synchronize", "set_device", "manual_seed", "ipc_collect"], nothing),
    **dict.fromkeys(_FIGURES, lambda *args: 1),
    mem_get_info=lambda *args: (1, 1),
    get_device_name=lambda: "CPU",
    current_device=lambda: _Index("cpu"),
    is_available=lambda: True,
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    Stream=torch.cpu.Stream,
    stream=torch.cpu.stream,
    current_stream=torch.cpu.current_stream,
)


class Platform(PlatformCUDA):
    """Ray still schedules by GPUs, which the cluster only claims to have."""

    device_name, device_module = "cpu", _DEVICE
    set_device = synchronize = manual_seed = manual_seed_all = set_allocator_settings = empty_cache = nothing

    def is_available(self):
        return True

    def current_device(self):
        return _Index("cpu")

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def nvtx_range(self, message):
        return nullcontext()


def start_gloo(*args, start=dist.init_process_group, **kwargs):
    """verl names a backend for the host and one for the device, and torch refuses the same device twice."""
    return start(*args, **kwargs | ({"backend": "gloo"} if kwargs.get("backend") == "cpu:gloo,cpu:gloo" else {}))


def keep_linear_weights(utils):
    """vLLM's CPU build packs them and drops the originals, so verl would have nowhere to put new ones."""
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )


def pack_new_experts(module):
    """vLLM's CPU build packs the experts' weights only the first time, and would misread those that verl sends."""
    set_up = module.UnquantizedFusedMoEMethod._setup_kernel

    def packing(method, layer, **weights):
        kernel = method.moe_kernel
        set_up(method, layer, **weights)
        if kernel is not None:
            kernel.fused_experts.process_weights_after_loading(layer)

    module.UnquantizedFusedMoEMethod._setup_kernel = packing


def attend(query, key, value, mask, length, *, position_ids, softmax_scale=None, **others):
    """In place of FlashAttention, around which verl puts its sequence parallelism. Tensors are [1, T, heads, size]."""
    sequence = (position_ids[0] == 0).cumsum(0)
    allowed = (sequence[:, None] == sequence).tril()
    heads = (each.transpose(1, 2) for each in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads, allowed, scale=softmax_scale, enable_gqa=True)
    return output.transpose(1, 2)


def offer_packed_attention(monkey_patch):
    from transformers import AttentionInterface
    from transformers.integrations.flash_attention import flash_attention_forward

    monkey_patch._flash_attention_forward = attend
    AttentionInterface.register("packed", flash_attention_forward)


def accept_cpu_weights(init_utils):
    init_utils._check_module_states_for_sync_module_states = nothing


def offload_unpinned(activation_offload):
    handler = activation_offload.SynchronizedGroupOffloadHandler
    handler.offload = staticmethod(partial(handler.offload, pin_memory=False))


platform_manager._current_platform = Platform()
dist.init_process_group = start_gloo
torch.Tensor.pin_memory = lambda tensor: tensor
AfterImport("vllm.model_executor.layers.utils", keep_linear_weights)
AfterImport("verl.models.transformers.monkey_patch", offer_packed_attention)
AfterImport("torch.distributed.fsdp._init_utils", accept_cpu_weights)
AfterImport("verl.utils.activation_offload", offload_unpinned)
AfterImport("vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method", pack_new_experts)
