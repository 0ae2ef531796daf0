"""The worker that every server of vllm_serving.py runs, whatever its routing: made-up weights, and one probe."""

import torch
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.gpu_worker import Worker as GpuWorker

from routelake.capture.engines.vllm.internals import wrap_class

_experts = {}


def _share_experts(original, method, layer, *args, **kwargs):
    """All layers use one layer's experts, so that several servers fit one GPU.

    A step reads as many bytes as before: at Qwen3-30B-A3B's shape a layer's experts are 24 times the L2 cache.
    """
    original(layer, *args, **kwargs)
    for name in ("w13_weight", "w2_weight"):
        getattr(layer, name).data = _experts.setdefault(name, getattr(layer, name).data)


class Worker(GpuWorker):
    def load_model(self, **options):
        wrap_class(UnquantizedFusedMoEMethod, "create_weights", _share_experts)
        super().load_model(**options)
        torch.manual_seed(0)
        with torch.no_grad():  # vLLM's dummy weights are so small that routers tie
            for name, weight in self.get_model().named_parameters():
                weight.fill_(1) if "norm" in name else weight.normal_(std=1.0 if "embed" in name else 0.02)
        torch.cuda.empty_cache()

    def watch_routelake(self):
        """From now on, count the device allocations and the compilations within routelake's calls."""
        from routelake.capture.engines.vllm.routers import RouterTap
        from routelake.capture.engines.vllm.worker import WorkerTap
        from routelake.kernels import blocks, finish, step
        from routelake.kernels.launch import Kernel

        kernels = [
            each for module in (blocks, finish, step) for each in vars(module).values() if isinstance(each, Kernel)
        ]
        self.watched = {"calls": 0, "allocations": 0, "compilations": 0}

        def totals():
            allocations = torch.cuda.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"]
            return allocations, sum(kernel.num_binaries for kernel in kernels)

        def count(original, tap, *args):
            before = totals()
            original(*args)
            self.watched["calls"] += 1
            for name, old, new in zip(("allocations", "compilations"), before, totals(), strict=True):
                self.watched[name] += new - old

        wrap_class(WorkerTap, "_apply", count)
        wrap_class(RouterTap, "_record", count)

    def watched_routelake(self):
        return self.watched
