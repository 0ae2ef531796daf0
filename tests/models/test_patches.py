import copy
import io
from contextlib import ExitStack

import pytest
import torch
from torch.nn.utils import parametrize

from routelake import InputError
from routelake.capture import model_shape, record_continuous
from routelake.models.patches import wrapped
from routelake.train import replay
from tests.tiny_models import tiny_model
from tests.train.reference import foreign_batch, loss_of
from tests.train.samples import new_run


class Speaker:
    def say(self):
        return "own"


def adding(word):
    return lambda original: f"{original()} {word}"


def test_wrappers_nest_and_their_blocks_may_end_in_any_order():
    speaker, first, second = Speaker(), ExitStack(), ExitStack()
    first.enter_context(wrapped(speaker, "say", adding("a")))
    second.enter_context(wrapped(speaker, "say", adding("b")))
    assert speaker.say() == "own a b"
    first.close()
    assert speaker.say() == "own b"
    second.close()
    assert vars(speaker) == {}


def test_of_the_wrappers_in_one_role_only_the_latest_runs():
    speaker = Speaker()
    with wrapped(speaker, "say", adding("a"), role="replay"), wrapped(speaker, "say", adding("b")):
        with wrapped(speaker, "say", adding("c"), role="replay"):
            assert speaker.say() == "own c b"
        assert speaker.say() == "own a b"


def test_a_method_that_is_gone_names_its_package():
    with pytest.raises(InputError, match="release of torch is not supported: ReLU has no say"):
        wrapped(torch.nn.ReLU(), "say", adding("a")).__enter__()


def test_a_module_that_copies_itself_leaves_the_wrapper_behind_too():
    linear = parametrize.register_parametrization(torch.nn.Linear(1, 1), "weight", torch.nn.Identity())
    names = set(vars(linear))
    with wrapped(linear, "forward", lambda original, values: None):
        assert set(vars(copy.deepcopy(linear))) == names
    assert set(vars(linear)) == names


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("during", ["recording", "replay"])
def test_a_copy_made_inside_a_block_is_a_model_of_its_own(during, duplicate):
    model = tiny_model("qwen3_moe")
    batch = foreign_batch(model)
    native, names = loss_of(model, batch), [set(vars(module)) for module in model.modules()]
    writer = new_run(shape=model_shape(model)).writer()
    with writer, replay(model, batch) if during == "replay" else record_continuous(model, writer):
        loss_of(model, batch)
        reference = duplicate(model)
        assert torch.equal(loss_of(reference, batch), native)
    with torch.no_grad():
        for values in model.parameters():
            values.mul_(2)
    assert torch.equal(loss_of(reference, batch), native)
    assert [set(vars(module)) for module in reference.modules()] == names
