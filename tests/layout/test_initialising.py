"""A model that was built on the meta device gets its own kind of initial weights."""

import peft
import pytest
import torch
from accelerate import init_empty_weights
from torch import nn

from anychip import AnychipWarning, Runtime, SettingError
from support.tasks import CAUSAL, CLASSIFY, MASKED, TRANSLATE
from support.trainers import build, extended, logged

pytestmark = pytest.mark.filterwarnings("ignore:.*meta")


def empty(task, family, **changes):
    with init_empty_weights():
        return task.model(family, **changes)


@pytest.mark.parametrize(
    ("task", "family"), [(CAUSAL, "gpt2"), (CAUSAL, "mixtral"), (MASKED, "bert"), (TRANSLATE, "t5")]
)
def test_weights_are_spread_as_the_model_itself_would_spread_them(task, family):
    wide = {"gpt2": {"n_embd": 64}, "t5": {"d_model": 64}}.get(family, {"hidden_size": 64})
    torch.manual_seed(0)
    found, expected = Runtime().prepare(empty(task, family, **wide)), task.model(family, **wide)
    assert dict(found.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    for name, weight in expected.named_parameters():
        own = found.get_parameter(name)
        assert type(own) is nn.Parameter and own.requires_grad
        if weight.std() == 0:
            assert torch.equal(own, weight), name
        else:
            assert own.std().item() == pytest.approx(weight.std().item(), rel=0.3), name


def test_the_seed_alone_decides_and_blocks_differ():
    def weights(seed, draws):
        torch.manual_seed(seed)
        torch.rand(draws)
        return [layer.mlp.up_proj.weight for layer in Runtime().prepare(empty(CAUSAL, "llama")).model.layers]

    first, second = weights(1, draws=0)
    assert torch.equal(first, weights(1, draws=5)[0])
    assert not torch.equal(first, second) and not torch.equal(first, weights(2, draws=0)[0])


def test_a_load_that_had_no_effect_is_not_silent():
    model = empty(CAUSAL, "llama")
    model.load_state_dict(CAUSAL.model("llama").state_dict())
    with pytest.warns(AnychipWarning, match="whatever was loaded into them.*is lost"):
        Runtime().prepare(model)


def test_a_trainer_trains_it():
    trainer = build(empty(CLASSIFY, "bert"), extended(num_train_epochs=8), CLASSIFY.rows(4))
    trainer.train()
    assert logged(trainer)[-1] < logged(trainer)[0] / 2


def test_plain_modules_and_their_buffers_are_reset():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8))
    linear, norm = Runtime().prepare(model)
    assert 0.1 < linear.weight.abs().max() <= 1 / 8
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(8).state_dict())


def test_loaded_weights_beside_empty_ones_are_kept():
    model, expected = CLASSIFY.model("bert"), CLASSIFY.model("bert")
    model.classifier.to("meta")
    with pytest.warns(AnychipWarning, match="2 of the model's .*'classifier.weight'. They start at random"):
        Runtime().prepare(model)
    torch.testing.assert_close(model.bert.state_dict(), expected.bert.state_dict(), rtol=0, atol=0)
    assert model.classifier.weight.std() > 0


@pytest.mark.parametrize("kind", ["weight", "buffer", "whole numbers", "mask"])
def test_what_nothing_initialises_is_refused(kind):
    with torch.device("meta"):
        model = nn.ModuleDict({"layer": nn.Linear(2, 2)})
        tensors = {"buffer": torch.ones(2), "whole numbers": torch.arange(2), "mask": torch.ones(2, dtype=torch.bool)}
        model.scale = nn.Parameter(torch.ones(2)) if kind == "weight" else nn.Buffer(tensors[kind])
    with pytest.raises(SettingError, match="'scale' is on the meta device.*on the host"):
        Runtime().prepare(model)


def test_adapters_on_a_model_that_was_never_loaded_are_refused():
    model = peft.get_peft_model(empty(CAUSAL, "llama"), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(SettingError, match="never loaded.*load_model"):
        Runtime().prepare(model)
