import math
import pickle
from collections import Counter

import pytest
import torch

from routelake.train import ReplayReport, collate
from routelake.train.integrations.job.metrics import Tally
from tests.train.samples import SHAPE, content, routings

REQUESTS = routings((9, 5), gaps={0: slice(2, 4)})


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
def test_the_share_replayed_and_the_load_leave_out_padding_and_filler(layout):
    tally = Tally()
    tally.add_routing(collate(REQUESTS, layout=layout, pad_to_multiple_of=4), None, replayed=True)
    rows = [row for n, row in enumerate(content("r0", 9)[1]) if n not in (2, 3)] + list(content("r1", 5)[1])
    busiest = max(Counter((layer, expert) for row in rows for layer in range(3) for expert in row[layer]).values())
    metrics = tally.metrics()
    assert metrics["routelake/replayed_share"] == 10 / 12
    assert metrics["routelake/max_vio"] == pytest.approx(busiest / (10 * SHAPE.top_k / SHAPE.num_experts) - 1)
    assert not {"routelake/router_mismatch", "routelake/k3_kl"} & metrics.keys()


def test_the_kl_counts_sampled_tokens_whose_logprob_is_known():
    tally = Tally()
    train, rollout = torch.tensor([[0.3, 0.5, 0.9, 0.9]]).log(), torch.tensor([[0.1, 0.4, math.nan, 0.1]]).log()
    tally.add_logprobs(train, rollout, torch.tensor([[1, 1, 1, 0]]))
    assert tally.metrics()["routelake/k3_kl"] == pytest.approx((2 - math.log(3) + 0.25 - math.log(1.25)) / 2)
    assert tally.metrics()["routelake/extreme_share"] == 0.5


def test_workers_add_up_but_wait_side_by_side():
    first, second = Tally(wait_seconds=2), Tally(wait_seconds=3)
    first.add_routing(collate(REQUESTS[:1]), ReplayReport(6, 3, {1: 3, 2: 0, 3: 0}), replayed=False)
    second.add_routing(collate(REQUESTS[1:]), ReplayReport(4, 2, {1: 2, 2: 1, 3: 0}), replayed=False)
    whole = Tally(wait_seconds=3)
    whole.add_routing(collate(REQUESTS), ReplayReport(10, 5, {1: 5, 2: 1, 3: 0}), replayed=False)
    total = Tally.of_workers(pickle.loads(pickle.dumps([first, second])))
    assert total.metrics() == whole.metrics()
    assert (total.metrics()["routelake/router_mismatch"], total.metrics()["routelake/replayed_share"]) == (0.2, 0)
    assert total.layer_metrics() == {
        f"routelake/router_mismatch/{n}": share for n, share in [(1, 0.5), (2, 0.1), (3, 0)]
    }
    assert (first + second).wait_seconds == 5
