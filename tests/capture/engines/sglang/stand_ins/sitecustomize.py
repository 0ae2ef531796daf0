"""Lets SGLang run without a GPU's packages. Python loads this file in each of its processes, from PYTHONPATH.

Nothing here touches the routing or its capture, except that LATE_COPIES makes the device seem slow.
"""

import gc
import importlib.machinery
import os
import pkgutil
import sys
import types

MODELS = (".qwen3_moe", ".glm4_moe", ".gpt_oss", ".qwen3_next")

# Anything can be imported from these, and raises when it is called. torchvision joins them below.
hollow = {"sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess"}
after_import = {}


def amends(name):
    return lambda function: after_import.setdefault(name, function)


@amends("transformers.utils.import_utils")
def hide_torchvision_from_transformers(module):
    module.is_torchvision_available()  # it remembers the answer
    hollow.add("torchvision")


def list_modules(path=None, prefix="", listing=pkgutil.iter_modules):
    """SGLang imports every model that it finds, which is slow."""
    return (each for each in listing(path, prefix) if prefix != "sglang.srt.models." or each.name.endswith(MODELS))


@amends("openai_harmony")
def download_no_vocabulary(module):
    module.load_harmony_encoding = hollow_member(module.__name__, "load_harmony_encoding")


@amends("sglang.srt.mem_cache.pool_host.common")
def pin_nothing(module):
    module._cuda_host_register = module._cuda_host_unregister = lambda *_, **__: None


@amends("sglang.srt.mem_cache.pool_host.mha")
def copy_kv_with_torch(module):
    def transfer(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for layer, target in enumerate(dst_layers):
            target.index_copy_(0, dst_indices, src_layers[layer][src_indices])

    module.transfer_kv_direct = transfer
    module.MHATokenToKVPoolHost.pin_memory = property(lambda _: False, lambda *_: None)


@amends("sglang.srt.layers.attention.torch_native_backend")
def complete_the_torch_backend(module):
    import drafts

    backend = module.TorchNativeAttnBackend
    drafts.attend_to_trees(backend)
    backend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # for the padding of DP attention
    forward = backend.forward
    backend.forward = lambda *arguments, sinks=None, **options: forward(*arguments, **options)


@amends("sglang.srt.disaggregation.mode")
def keep_the_fake_peer_on_loopback(module):
    module.FAKE_BOOTSTRAP_HOST = "127.0.0.1"


@amends("sglang.srt.arg_groups.model_hook")
def allow_gpt_oss_without_sinks(module):
    """The test gives transformers sinks that take no weight, to match."""
    module.attention_backends_of = lambda _: ("intel_amx", "intel_amx")


@amends("sglang.srt.layers.moe.fused_moe_native")
def skip_other_ranks_experts(module):
    """Under expert parallelism their ids are -1 by now."""
    forward = module.moe_forward_native

    def moe_forward_native(layer, hidden, chosen, config):
        weights, ids, _ = chosen
        columns = zip((weights * (ids >= 0)).split(1, 1), ids.clamp(min=0).split(1, 1), strict=True)
        return sum(forward(layer, hidden, (*column, None), config) for column in columns)

    module.moe_forward_native = moe_forward_native


@amends("sglang.srt.models.qwen3_next")
def skip_linear_attention(module):
    """Its states are still allocated and cached. The test gives transformers zero weights to match."""
    module.Qwen3GatedDeltaNet.forward = lambda _, hidden_states, *__, **___: hidden_states * 0
    for name in ("fused_sigmoid_gating_delta_rule_update", "chunk_gated_delta_rule", "fused_gdn_gating"):
        setattr(module.torch.ops.sgl_kernel, f"{name}_cpu", hollow_member("sgl_kernel", name))


@amends("sglang.srt.eplb.expert_distribution")
def empty_no_cache(module):
    module.torch.cpu.empty_cache = lambda: None


@amends("routelake.capture.engines.sglang.ordered_calls")
def delay_copies(module):
    def has_arrived(copy):
        copy.times_asked = getattr(copy, "times_asked", 0) + 1
        return copy.times_asked > int(os.environ.get("LATE_COPIES", 0))

    module.HostCopy.has_arrived = has_arrived


class Hollow(type):
    def __getattr__(cls, name):
        return hollow_member(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} needs a GPU build")


def hollow_member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Hollow(f"{owner}.{name}", (), {})


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name in hollow or name.partition(".")[0] in hollow:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name not in after_import:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), after_import[name](module))
        return spec

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        import drafts

        vars(module).update({name: member for name, member in vars(drafts).items() if not name.startswith("_")})
        module.__getattr__ = lambda name: hollow_member(module.__name__, name)


sys.meta_path.insert(0, Finder())
pkgutil.iter_modules = list_modules
gc.set_threshold(200_000)  # which shortens the imports
