import pytest
import torch

from routelake.train.replaying.forcing import Forcing
from routelake.train.replaying.rebinding import can_rebind
from tests.tiny_models import tiny_model

SCALE = 1
SCORES = torch.tensor([[4.0, 3, 2, 1], [4, 3, 2, 1]])


def without_last(scores):
    return scores.masked_fill(torch.arange(4) == 3, 0)


class Plain(torch.nn.Module):
    def forward(self, scores, k=2):
        return torch.topk(scores * SCALE, k=k)


class AsMethod(torch.nn.Module):
    def forward(self, scores):
        return scores.topk(2)


class MasksInAFunction(torch.nn.Module):
    def forward(self, scores):
        return torch.topk(without_last(scores), 2)


class MasksInAMethod(torch.nn.Module):
    limit = staticmethod(without_last)

    def forward(self, scores):
        return torch.topk(self.limit(scores), 2)


def forced(router):
    forcing = Forcing(torch.tensor([[3, 1], [3, 1]]), torch.tensor([[True], [False]]), 4)
    return [each.tolist() for each in forcing.run(router.forward, (SCORES,), {})]


@pytest.mark.parametrize("router", [Plain(), AsMethod(), MasksInAFunction(), MasksInAMethod()], ids=repr)
def test_a_router_is_forced_alike_however_it_spells_its_choice(router):
    assert forced(router) == [[[1, 3], [4, 3]], [[3, 1], [0, 1]]]
    assert can_rebind(router.forward) == isinstance(router, Plain)


def test_a_rebound_router_sees_its_modules_names_change(monkeypatch):
    forced(Plain())
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert forced(Plain())[0] == [[10, 30], [40, 30]]


def test_qwens_router_takes_the_quick_way():
    assert can_rebind(tiny_model("qwen3_moe").model.layers[0].mlp.gate.forward)
