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


@amends("sglang.srt.layers.attention.torch_native_backend")
def verify_drafts(module):
    import drafts

    drafts.attend_to_trees(module.TorchNativeAttnBackend)


@amends("sglang.srt.models.qwen3_next")
def skip_linear_attention(module):
    """Its states are still allocated and cached. The test gives transformers zero weights to match."""
    module.Qwen3GatedDeltaNet.forward = lambda _, hidden_states, *__, **___: hidden_states * 0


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
