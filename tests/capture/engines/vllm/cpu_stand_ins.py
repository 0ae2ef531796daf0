"""What vLLM's CPU build lacks for expert and data parallelism. Each worker imports it, for the `Extension`."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


class Extension:
    pass


def apply(self, *, topk_weights, topk_ids, expert_map, **others):
    """It maps the ids in place, as some kernels do, so the plugin has to notice and copy them first."""
    if expert_map is not None:
        local = expert_map[topk_ids.long()]
        topk_weights = topk_weights * (local >= 0)
        topk_ids.copy_(local.clamp(min=0))
    _apply(self, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=None, **others)


def all_gatherv(self, parts, dim=0, sizes=None):
    everyone = [None] * self.world_size
    dist.all_gather_object(everyone, parts, self.device_group)
    if isinstance(parts, torch.Tensor):
        return torch.cat(everyone, dim)
    return [torch.cat(each, dim) for each in zip(*everyone, strict=True)]


def reduce_scatterv(self, whole, dim=-1, sizes=None):
    dist.all_reduce(whole := whole.clone(), group=self.device_group)
    return whole.split(sizes or whole.shape[dim] // self.world_size, dim)[self.rank_in_group].contiguous()


CPUUnquantizedExperts.apply = apply
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
