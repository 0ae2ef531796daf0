import pytest
import trl

from routelake import InputError
from routelake.train.integrations.trl import internals


def test_every_private_name_of_trl_is_where_we_expect_it():
    internals.check()
    internals.check_source()


@pytest.mark.parametrize("moved", [None, lambda self, batch: None])
def test_a_method_that_moved_is_named(monkeypatch, moved):
    if moved:
        monkeypatch.setattr(trl.GRPOTrainer, "_generate", moved)
    else:
        monkeypatch.delattr(trl.GRPOTrainer, "_generate")
    with pytest.raises(InputError, match=r"has no GRPOTrainer._generate\(prompts\)"):
        internals.check()
